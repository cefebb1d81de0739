# One server and its disk. Build the image from the Dockerfile, name it below, and then:
#   kubectl create secret generic tidegate --from-literal=password="$(openssl rand -hex 24)"
#   kubectl apply -f kubernetes.yml
apiVersion: v1
kind: Service
metadata:
  name: tidegate
spec:
  clusterIP: None
  selector: { app: tidegate }
  ports:
    - { name: http, port: 9464 }
    - { name: postgres, port: 5464 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tidegate
spec:
  serviceName: tidegate
  # A second replica would be another engine, with a state of its own; see cluster/kubernetes.yml.
  replicas: 1
  selector:
    matchLabels: { app: tidegate }
  template:
    metadata:
      labels: { app: tidegate }
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: tidegate
          image: tidegate:0.1.0
          workingDir: /data
          args:
            - serve
            - --state=/data/state
            - --listen=0.0.0.0:9464
            - --pg-listen=0.0.0.0:5464
            - --password-file=/run/secrets/tidegate/password
            - --workers=2
            - --memory=1GiB
            - --log-format=json
          ports:
            - { name: http, containerPort: 9464 }
            - { name: postgres, containerPort: 5464 }
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, failureThreshold: 120 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 5 }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: scratch, mountPath: /tmp }
            - { name: password, mountPath: /run/secrets/tidegate, readOnly: true }
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: password, secret: { secretName: tidegate } }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
