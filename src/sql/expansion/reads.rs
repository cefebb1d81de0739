//! The tables that a query reads, once its views and `WITH` queries are put in.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::ControlFlow;
use std::rc::Rc;

use datafusion::common::TableReference;
use datafusion::sql::sqlparser::ast::{self, ObjectName, Visit, Visitor};

use crate::error::{Result, refuse};

const MAX_READS: usize = 1024;

/// How often each name is read.
type Reads = HashMap<String, usize>;

/// Counts the reads of one query.
#[derive(Default)]
struct Counter {
    /// The `WITH` queries that have yet to end, with their names. They are known by their addresses.
    named: HashMap<*const ast::Query, String>,
    /// The reads of the whole query so far, and then of each `WITH` query that the visit is in.
    open: Vec<Reads>,
    ended: HashMap<String, Reads>,
}

impl Visitor for Counter {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        if self.open.is_empty() || self.named.contains_key(&std::ptr::from_ref(query)) {
            self.open.push(Reads::new());
        }
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        self.named.extend(tables.map(|table| (&raw const *table.query, table.alias.name.value.clone())));
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        if let Some(name) = self.named.remove(&std::ptr::from_ref(query)) {
            self.ended.insert(name, self.open.pop().unwrap_or_default());
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, relation: &ObjectName) -> ControlFlow<()> {
        let Some(reads) = self.open.last_mut() else { return ControlFlow::Continue(()) };
        let parts = relation.0.iter().filter_map(|part| Some(&part.as_ident()?.value[..]));
        let name = &Vec::from_iter(parts).join(".");
        for (name, times) in self.ended.get(name).into_iter().flatten().chain([(name, &1)]) {
            *reads.entry(name.clone()).or_default() += times;
        }
        if reads.values().sum::<usize>() > MAX_READS {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

/// One query's place in the whole that it is put into.
pub(in crate::sql) struct Expansion {
    /// How many reads the whole has so far.
    total: Rc<Cell<usize>>,
    /// How many copies of this query it has.
    copies: usize,
    reads: Reads,
}

impl Default for Expansion {
    fn default() -> Self {
        Self { total: Rc::default(), copies: 1, reads: Reads::new() }
    }
}

impl Expansion {
    /// Adds the reads of its query to the whole.
    pub(in crate::sql) fn count(&mut self, query: &ast::Query) -> Result<()> {
        let mut counter = Counter::default();
        let is_cut_short = query.visit(&mut counter).is_break();
        self.reads = counter.open.pop().unwrap_or_default();
        self.total.update(|total| total + self.copies * self.reads.values().sum::<usize>());
        if is_cut_short || self.total.get() > MAX_READS {
            refuse!(
                "with its views and WITH queries put in, the query reads over {MAX_READS} of them and of tables; make one that it repeats a MATERIALIZED VIEW"
            );
        }
        Ok(())
    }

    /// The place of a view that its query names. The first mention stands for all, so a later one adds nothing.
    pub(in crate::sql) fn of_view(&mut self, name: &TableReference) -> Self {
        let times = self.reads.insert(name.to_vec().join("."), 0).unwrap_or(1);
        Self { total: Rc::clone(&self.total), copies: self.copies * times, reads: Reads::new() }
    }
}
