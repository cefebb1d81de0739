# Three nodes of a cluster, beside a Kafka, an etcd and a bucket that you have. Name those and the image below, and then:
#   kubectl create secret generic tidegate --from-literal=password="$(openssl rand -hex 24)"
#   kubectl create secret generic tidegate-s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f kubernetes.yml
apiVersion: v1
kind: Service
metadata:
  name: tidegate
spec:
  clusterIP: None
  # A node may have partitions of a view before it is ready.
  publishNotReadyAddresses: true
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
  # Up to --partitions of them get work.
  replicas: 3
  podManagementPolicy: Parallel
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
            - --cluster=main
            - --kafka=kafka:9092
            - --etcd=http://etcd:2379
            - --snapshots=s3://tidegate
            - --partitions=12
            - --advertise=http://$(POD).tidegate:9464
            - --state=/data/state
            - --listen=0.0.0.0:9464
            - --pg-listen=0.0.0.0:5464
            - --password-file=/run/secrets/tidegate/password
            - --workers=2
            - --memory=1GiB
            - --log-format=json
          env:
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
          # It may also have AWS_REGION and AWS_ENDPOINT_URL_S3.
          envFrom:
            - secretRef: { name: tidegate-s3 }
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
