//! Lowers the first rows of a sort: a `ROW_NUMBER()` that a filter limits, and `ORDER BY` with `LIMIT`.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, FetchType, Limit, Operator, SkipType, Sort, ident, lit};
use tidegate_actors::operator::{Calc, FirstRows, Ranking, TopN};

use super::stream::{
    Op, Order, Role, Stream, Value, key_of, layout_of, names, order_layout, output, sort_key_of,
    stored_types, window_among,
};
use super::{Lowering, Want, column_index, columns_in};
use crate::error::{Result, refuse};
use crate::plan::{Bound, Timing};
use crate::sql::errors::from_datafusion;
use crate::sql::expression::unaliased;

/// A top-N works on a key's first rows at once, so it is not for more than this many.
pub(super) const MAX_TOP_ROWS: usize = 100_000;

/// That a filter passes no row in which a column is above `limit`.
#[derive(Clone, Copy)]
pub(super) struct RankLimit {
    pub(super) column: usize,
    pub(super) limit: usize,
}

/// The column that an expression is, as any wide integer.
pub(super) fn rank_column(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    match unaliased(expr) {
        Expr::Cast(cast) if matches!(cast.field.data_type(), DataType::Int64 | DataType::Int32) => {
            rank_column(&cast.expr, schema)
        }
        other => column_index(other, schema),
    }
}

/// Adds what `predicate` limits and what it reads to `want`. An upper limit alone does not count as reading a column.
pub(super) fn add_limits(predicate: &Expr, schema: &DFSchema, want: &mut Want) {
    let number = |expr: &Expr| match expr {
        Expr::Literal(value, _) if value.data_type().is_integer() => {
            i64::try_from(value.cast_to(&DataType::Int64).ok()?).ok()
        }
        _ => None,
    };
    let compared = |column: &Expr, operator: Operator, value: &Expr| {
        let (column, value) = (rank_column(column, schema)?, number(value)?);
        match operator {
            Operator::LtEq => Some((column, value, false)),
            Operator::Lt => Some((column, value.saturating_sub(1), false)),
            Operator::Eq => Some((column, value, value != 1)),
            _ => None,
        }
    };
    for part in split_conjunction(predicate) {
        let limit = match part {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                compared(left, *op, right).or_else(|| compared(right, op.swap()?, left))
            }
            _ => None,
        };
        want.ranks.extend(limit.map(|(column, limit, _)| RankLimit { column, limit: limit.max(1) as usize }));
        if limit.is_none_or(|(_, _, reads)| reads) {
            columns_in(part, schema).for_each(|column| want.unused.retain(|&unused| unused != column));
        }
    }
}

/// What a top-N is asked for.
pub(super) struct Top<'a> {
    pub(super) keys: &'a [Value],
    pub(super) order: &'a Order,
    pub(super) limit: usize,
    pub(super) numbers_rows: bool,
    /// Whether the rows that it would keep in turn are wanted as versions.
    pub(super) versions: bool,
}

impl Lowering<'_> {
    /// The input's columns, and each row's place as a BIGINT.
    pub(super) fn top(
        &self,
        input: Stream,
        Top { keys, order, limit, numbers_rows, versions }: Top<'_>,
    ) -> Result<Stream> {
        let values = input.columns.clone();
        let key: Option<Vec<_>> = keys.iter().map(|key| key.source).collect();
        let with_first_place = |stream: Stream| -> Result<Stream> {
            let columns = [&stream.columns[..], &[self.computed(&lit(1i64), &DFSchema::empty())?]].concat();
            Ok(stream.project(columns))
        };
        let by_time = match order {
            [(time, options)] if limit == 1 && time.role.is_time() => {
                time.source.map(|column| (column, time.role, options.descending))
            }
            _ => None,
        };
        let window = window_among(keys).and_then(|(window, end)| Some((window, keys[end].source?)));
        match by_time.filter(|_| window.is_none()) {
            Some((time, role, true)) if versions && role != Role::ProcessingTime => {
                let mut stream = Stream { key, ..input.in_order() };
                stream.columns.iter_mut().for_each(|column| {
                    column.role = if column.source == Some(time) { Role::EventTime } else { Role::Plain }
                });
                return with_first_place(stream);
            }
            Some((time, role, false)) if role == Role::ProcessingTime || self.prefers_appends => {
                let op =
                    Op::new(format!("Keep the first row of each {}", names(keys)), Timing::Passes, |space| {
                        FirstRows::new(space)
                    })
                    .state(
                        format!("first rows keys{}", layout_of(keys)),
                        Bound::Grows(format!("each {}", names(keys))),
                    );
                let stream = match role {
                    Role::ProcessingTime => {
                        input.in_order().with_head([key_of(keys)?], &values).shuffle().then(op).skip(1)
                    }
                    _ => {
                        let values: Vec<_> = values
                            .iter()
                            .map(|value| {
                                value.clone().with_role(if value.source == Some(time) {
                                    Role::EventTime
                                } else {
                                    Role::Plain
                                })
                            })
                            .collect();
                        self.sorted(input, keys, order, &values, time, false)?.then(op).skip(2)
                    }
                };
                return with_first_place(stream);
            }
            _ => {}
        }
        let by_arrival = matches!(order, [(time, _)] if time.role == Role::ProcessingTime);
        let ranking = Ranking {
            types: stored_types(&values)?,
            limit,
            numbers_rows,
            retracts: input.updating(),
            latest_wins: matches!(order, [(time, options)] if time.role.is_time() && options.descending),
            window_end: window.map(|(_, end)| end),
        };
        let label = format!("Top {limit} by {} of each {}", sort_key_of(order)?.scalar.sql, names(keys));
        let layout = format!(
            "top {} keys{} order{} {}{}",
            window.map_or_else(String::new, |(window, _)| self.window_layout(window)),
            layout_of(keys),
            order_layout(order),
            if ranking.retracts { "bag" } else { "rows" },
            layout_of(&values)
        );
        let (timing, bound) = match (window, keys) {
            (Some(_), _) => (Timing::Needs, Bound::Watermark("a window's rows are removed once it closes")),
            _ if ranking.retracts => {
                (Timing::Drops, Bound::Grows("every row of a top-N, until it is retracted".to_owned()))
            }
            (_, []) => (Timing::Drops, Bound::Fixed("the first rows")),
            _ => (Timing::Drops, Bound::Grows(format!("the first rows of each {}", names(keys)))),
        };
        let op = Op::new(label, timing, move |space| TopN::new(space, ranking.clone()))
            .waiting_for_barrier(window.is_none())
            .meaning(format!("{} {numbers_rows}", names(&values)))
            .state(layout, bound);
        let (head, input_key) =
            ([key_of(keys)?, sort_key_of(if by_arrival { &[] } else { order })?], input.key.clone());
        let input = if by_arrival { input.in_order() } else { input }.with_head(head, &values);
        let is_kept =
            |role| matches!((role, window), (Role::Bound(own, _), Some((window, _))) if own == window);
        let columns = values
            .iter()
            .map(|value| value.clone().with_role(if is_kept(value.role) { value.role } else { Role::Plain }));
        let columns = columns.chain([output("place", DataType::Int64, Role::Plain)]);
        if let Some((window, end)) = window {
            let shuffled = self.shift(input, window, true).drop_late(2 + end, true).shuffle();
            return Ok(self.shift(shuffled.becomes(op, columns, false), window, false));
        }
        let stream = input.shuffle().becomes(op, columns, true);
        Ok(match key.filter(|_| limit == 1 || numbers_rows) {
            Some(key) => Stream {
                key: Some(key.into_iter().chain((limit > 1).then_some(values.len())).collect()),
                ordered: true,
                ..stream
            },
            None => Stream { key: input_key, ..stream },
        })
    }

    pub(super) fn limit(&mut self, limit: &Limit) -> Result<Stream> {
        let page = match (
            limit.get_skip_type().map_err(from_datafusion)?,
            limit.get_fetch_type().map_err(from_datafusion)?,
        ) {
            (SkipType::Literal(skip), FetchType::Literal(Some(fetch)))
                if skip.saturating_add(fetch) <= MAX_TOP_ROWS =>
            {
                (skip, fetch)
            }
            _ => refuse!(
                "in a flow, a LIMIT is a number that, with its OFFSET, is at most {MAX_TOP_ROWS}; filter on ROW_NUMBER() for more"
            ),
        };
        let mut below = &*limit.input;
        while let datafusion::logical_expr::LogicalPlan::Projection(projection) = below {
            below = &projection.input;
        }
        if !matches!(below, datafusion::logical_expr::LogicalPlan::Sort(_)) {
            refuse!("a flow's rows have no order, so a LIMIT needs an ORDER BY to say which it keeps");
        }
        self.lower(&limit.input, Want { page: Some(page), ..Want::default() })
    }

    pub(super) fn sort(&mut self, sort: &Sort, page: Option<(usize, usize)>) -> Result<Stream> {
        let Some((skip, fetch)) = page else {
            refuse!(
                "a flow's result has no order; add a LIMIT to keep its first rows, or put the ORDER BY in the SELECT that reads it"
            )
        };
        let input = self.input(&sort.input)?;
        let (order, width) = (self.order(&sort.expr, sort.input.schema(), &input)?, input.columns.len());
        let mut stream = self.top(
            input,
            Top {
                keys: &[],
                order: &order,
                limit: (skip + fetch).max(1),
                numbers_rows: skip > 0,
                versions: false,
            },
        )?;
        if skip > 0 || fetch == 0 {
            let fields = (0..=width).map(|column| {
                arrow::datatypes::Field::new(
                    column.to_string(),
                    stream.columns[column].data_type.clone(),
                    true,
                )
            });
            let schema = DFSchema::from_unqualified_fields(fields.collect(), Default::default())
                .map_err(from_datafusion)?;
            let least = ScalarValue::Int64(Some(if fetch == 0 { i64::MAX } else { skip as i64 }));
            let predicate = self.computed(&ident(width.to_string()).gt(lit(least)), &schema)?.expression();
            stream = stream.then(
                Op::new(format!("Skip {skip} rows"), Timing::Passes, move |_| {
                    Ok(Calc::filter(std::sync::Arc::clone(&predicate)))
                })
                .meaning(fetch),
            );
        }
        let columns = stream.columns[..width].to_vec();
        Ok(stream.project(columns))
    }
}
