use std::collections::BTreeMap;

use proptest::option::weighted;
use proptest::prelude::*;

use super::*;
use crate::barrier::Message;
use crate::operator::Operator;
use crate::state::{Checkpoint, Environment};
use crate::test_support::{Row, barrier, chunk, drive, environment, rows, sample, seeded, space};

const TYPES: [DataType; 3] = [DataType::Int64, DataType::Int64, DataType::Boolean];

fn operators(environment: &Environment) -> Vec<Box<dyn Operator>> {
    vec![
        Box::new(PartialAggregate::new(environment, &sample::aggregation(), None).unwrap()),
        Box::new(GroupAggregate::new(&space(environment), &sample::aggregation()).unwrap()),
    ]
}

#[test]
fn a_sum_may_pass_the_limit_on_its_way() {
    let (environment, _folder) = environment(1 << 30, 8);
    let (mut operators, mut checkpoint) = (operators(&environment), Checkpoint::new(0));
    let input = [i64::MAX, i64::MAX, -i64::MAX].map(|value| vec![Some(1), Some(value), None]);
    drive(&mut operators, Message::Chunk(chunk(&input, &TYPES)), &mut checkpoint);
    assert_eq!(
        rows(&drive(&mut operators, barrier(), &mut checkpoint)[0], 4),
        [[1, 3, 3, i64::MAX].map(Some)]
    );
}

#[test]
fn a_decimal_mean_rounds_half_away_from_zero() {
    assert_eq!(
        [(2, 3), (-2, 3), (1, 3), (1, 4), (-1, 4)].map(|(sum, count)| decimal_mean(sum, count, 1).unwrap()),
        [7, -7, 3, 3, -3]
    );
}

proptest! {
    #![proptest_config(seeded(64))]

    /// Each epoch is some rows, and whether a restart follows it.
    #[test]
    fn the_changes_add_up_to_the_batch_answer(
        evict: bool,
        batch_rows in 1..6usize,
        epochs in prop::collection::vec((prop::collection::vec((weighted(0.9, 0..8i64), weighted(0.8, -9..9i64), weighted(0.8, 0..2i64)), 0..12), prop::bool::weighted(0.2)), 1..12),
    ) {
        let (environment, _folder) = environment(if evict { 0 } else { 1 << 30 }, batch_rows);
        let mut running = operators(&environment);
        let (mut groups, mut view) = (BTreeMap::<_, Vec<Row>>::new(), BTreeMap::new());
        let mut unwritten: Option<Checkpoint> = None;
        for (input, restart) in epochs {
            let input: Vec<Row> = input.into_iter().map(|(k, v, f)| vec![k, v, f]).collect();
            let mut checkpoint = Checkpoint::new(0);
            prop_assert!(drive(&mut running, Message::Chunk(chunk(&input, &TYPES)), &mut checkpoint).is_empty());
            for changes in drive(&mut running, barrier(), &mut checkpoint) {
                prop_assert!(changes.len() <= 2 * batch_rows);
                for (index, row) in rows(&changes, 7).into_iter().enumerate() {
                    match changes.kind(index).retracts() {
                        true => prop_assert_eq!(view.remove(&row[0]), Some(row)),
                        false => prop_assert_eq!(view.insert(row[0], row), None),
                    }
                }
            }
            input.into_iter().for_each(|row| groups.entry(row[0]).or_default().push(row));
            prop_assert!(view.values().cloned().eq(groups.values().map(|group| sample::expected(group))));
            // The commit lags by an epoch, so that reads meet sealed rows.
            environment.store.commit(&unwritten.replace(checkpoint)).unwrap();
            if restart {
                environment.store.commit(&unwritten.take()).unwrap();
                running = operators(&environment);
            }
        }
    }
}
