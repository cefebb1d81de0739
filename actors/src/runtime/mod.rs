//! Runs flows: actors on one arbiter per worker, a coordinator, a commit thread and a publisher.
//!
//! Mailboxes carry control. Data moves on bounded [`edge`]s. Each flow has its own barriers and
//! commits, so one that is slow or failed holds up no other.

mod actor;
mod align;
mod chain;
mod commit;
mod coordinator;
mod dispatch;
mod edge;
mod flow;
mod graph;
mod handle;
mod journal;
mod ledger;
mod meter;
mod scheduler;
mod simulation;
mod source;
mod threads;
mod turn;

pub use commit::{CommitHook, CommitStep};
pub use dispatch::{Exchange, rows_by_owner};
pub use graph::{ActorSetup, FragmentId, Graph};
pub use handle::{FlowHandle, FlowSpec, FlowState, FlowStatus, Runtime, RuntimeConfig};
pub use journal::{Entry, Journal};
pub use ledger::Ledger;
pub use meter::{Meter, Reading};
pub use source::{Source, SourceStep};

#[cfg(test)]
mod tests;
