//! Where the partitions of a flow are in a cluster, and which of them are down.

use std::collections::BTreeMap;

use super::{Diagnosis, Severity, Standing, count};
use crate::error::Result;

impl Diagnosis<'_> {
    pub(super) fn placement(&mut self, Standing { state, error, running, .. }: &Standing) -> Result<()> {
        let mut by_node = BTreeMap::<u32, Vec<String>>::new();
        for (partition, &node) in self.flow.partitions.iter().enumerate() {
            by_node.entry(node).or_default().push(partition.to_string());
        }
        let mut others = Vec::new();
        for (node, partitions) in by_node.into_iter().filter(|(node, _)| *node != self.engine.node) {
            match self.engine.catalog.nodes.get(node)? {
                Some(info) => others.push(info.address),
                None => {
                    let text = format!(
                        "No node that lives has the partitions {}, and the watermark waits for them.",
                        partitions.join(", ")
                    );
                    self.say("cluster", Severity::Error, text);
                    self.advise("One takes them within seconds, if it can reach Kafka and etcd.");
                }
            }
        }
        if let Some(error) = error {
            self.say("state", Severity::Error, format!("The flow is down on this node, in {error}"));
            self.advise(
                "It tries again by itself, and at once after RESTART FLOW. It goes on from its last commit.",
            );
        } else if *state == "restoring" {
            self.say(
                "state",
                Severity::Warning,
                "This node is restoring some of the flow's partitions.".to_owned(),
            );
        }
        let all = count(self.flow.partitions.len() as u64, "partition");
        self.say(
            "cluster",
            Severity::Note,
            format!("This node runs {} of its {all}, and what follows is about those.", running.len()),
        );
        if !others.is_empty() {
            self.advise(format!("For the rest, ask {}.", others.join(", ")));
        }
        Ok(())
    }
}
