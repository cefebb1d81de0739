//! The statements on indexes.

use super::Script;
use crate::error::Result;
use crate::index::{self, Refresh};
use crate::sql::{Action, IndexStatement, Name};

impl Script<'_> {
    /// What follows `CREATE INDEX name`.
    pub(super) fn create_index(&mut self, name: Name) -> Result<Action> {
        if !self.takes("ON") {
            let is_nameless = name.last().eq_ignore_ascii_case("on");
            return Err(self.expected(if is_nameless { "the index's name before ON" } else { "ON" }));
        }
        let (table, indexed) = (self.name()?, self.list(Self::identifier)?);
        let included = if self.takes("INCLUDE") { self.list(Self::identifier)? } else { Vec::new() };
        Ok(Action::CreateIndex(IndexStatement { name, table, indexed, included, options: self.options()? }))
    }

    /// Any other, if one comes next.
    pub(super) fn index_action(&mut self) -> Result<Option<Action>> {
        let verbs = ["REFRESH", "OPTIMIZE", "RESTORE", "VACUUM", "CANCEL"];
        let Some(verb) = verbs.into_iter().find(|verb| self.takes(verb)) else { return Ok(None) };
        self.needs("INDEX")?;
        let name = self.name()?;
        let action = match verb {
            "REFRESH" if self.takes("INCREMENTAL") => index::Action::Refresh(Refresh::Incremental),
            "REFRESH" if self.takes("QUICK") => index::Action::Refresh(Refresh::Quick),
            "REFRESH" => {
                self.takes("FULL");
                index::Action::Refresh(Refresh::Full)
            }
            "OPTIMIZE" => index::Action::Optimize { is_full: !self.takes("QUICK") && self.takes("FULL") },
            "RESTORE" => index::Action::Restore,
            "VACUUM" => index::Action::Vacuum,
            _ => index::Action::Cancel,
        };
        Ok(Some(Action::Index(name, action)))
    }
}
