use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn set(ids: &[u64]) -> RowIdTreeMap {
    ids.iter().copied().collect()
}

fn selected(mask: RowIdMask) -> Vec<usize> {
    mask.selected_indices(0..10)
}

fn all_but(ids: &[usize]) -> Vec<usize> {
    (0..10).filter(|id| !ids.contains(id)).collect()
}

fn p() -> RowIdMask {
    RowIdMask::from_allowed(set(&[1, 2, 3])).also_block(set(&[2]))
}

#[test]
fn the_operations_give_the_known_answers() {
    let (q, r) = (|| RowIdMask::from_block(set(&[3, 4])), || RowIdMask::from_allowed(set(&[2, 4])));
    assert_eq!([p(), p() & q(), !p()].map(selected), [vec![1, 3], vec![1], all_but(&[1, 3])]);
    assert_eq!(
        [!RowIdMask::all_rows(), !RowIdMask::allow_nothing(), RowIdMask::all_rows() | q()].map(selected),
        [vec![], all_but(&[]), all_but(&[])]
    );
    assert_eq!(
        [p() | r(), p() | q(), q() | r()].map(selected),
        [vec![1, 2, 3, 4], all_but(&[4]), all_but(&[3])]
    );
    assert_eq!(
        [p().also_allow(set(&[2, 9])), r().also_block(set(&[4])), q().also_allow(set(&[3]))].map(selected),
        [vec![1, 3, 9], vec![2], all_but(&[3, 4])]
    );
    assert_eq!(p().selected_indices([3, 2, 1, 3, 9]), [0, 2, 3]);
    assert_eq!(RowIdMask::default().selected_indices([3, 2, 1, 3, 9]), [0, 1, 2, 3, 4]);
}

/// Every mask whose lists are absent or one of `sets`, against every other, at `probes`.
fn check_algebra(sets: &[RowIdTreeMap], probes: &[u64]) {
    let lists = || [None].into_iter().chain(sets.iter().cloned().map(Some));
    let has = |list: &Option<RowIdTreeMap>, id| list.as_ref().map(|list| list.contains(id));
    let masks: Vec<(RowIdMask, Vec<bool>)> = lists()
        .flat_map(|allow_list| {
            lists().map(move |block_list| RowIdMask { allow_list: allow_list.clone(), block_list })
        })
        .map(|mask| {
            let model = |&id: &u64| {
                has(&mask.allow_list, id) != Some(false) && has(&mask.block_list, id) != Some(true)
            };
            let bits = probes.iter().map(model).collect();
            (mask, bits)
        })
        .collect();
    let check = |mask: RowIdMask, expected: &dyn Fn(usize) -> bool| {
        assert_eq!(
            mask.selected_indices(probes.iter().copied()),
            Vec::from_iter((0..probes.len()).filter(|&at| expected(at)))
        );
    };
    for (a, a_bits) in &masks {
        check(RowIdMask::from_arrow(&a.clone().into_arrow()).unwrap(), &|at| a_bits[at]);
        check(!a.clone(), &|at| !a_bits[at]);
        for (b, b_bits) in &masks {
            check(a.clone() & b.clone(), &|at| a_bits[at] && b_bits[at]);
            check(a.clone() | b.clone(), &|at| a_bits[at] || b_bits[at]);
        }
    }
}

#[test]
fn the_algebra_is_exact_for_every_pair_of_masks_over_four_rows() {
    let ids = [0, 1, 70_000, 1 << 32];
    let subsets = (0..16).map(|bits| (0..4).filter(|at| bits >> at & 1 == 1).map(|at| ids[at]).collect());
    check_algebra(&Vec::from_iter(subsets), &[&ids[..], &[2, 2 << 32]].concat());
}

#[test]
fn the_algebra_is_exact_with_a_whole_fragment() {
    let mut whole = RowIdTreeMap::new();
    whole.insert_fragment(0);
    check_algebra(&[set(&[0, 1 << 32]), whole], &[0, 1, 1 << 32, 2 << 32]);
}

fn bytes(hex: &str) -> Vec<u8> {
    let digits = hex.replace(' ', "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

const FIVE: &str = "01000000 00000000 12000000 3a300000 01000000 00000000 10000000 0500";

#[test]
fn the_arrow_form_has_the_known_bytes() {
    let mut whole = RowIdTreeMap::new();
    whole.insert_fragment(7);
    for (list, hex) in [(set(&[]), "00000000"), (whole, "01000000 07000000 00000000"), (set(&[5]), FIVE)] {
        let expected = bytes(hex);
        assert_eq!(
            Vec::from_iter(&RowIdMask::from_block(list.clone()).into_arrow()),
            [Some(&expected[..]), None]
        );
        let allowed = RowIdMask::from_allowed(list.clone()).into_arrow();
        assert_eq!(Vec::from_iter(&allowed), [None, Some(&expected[..])]);
        assert_eq!(RowIdMask::from_arrow(&allowed).unwrap().allow_list(), Some(&list));
    }
}

#[test]
fn a_damaged_arrow_form_is_refused() {
    let error = |items: &[&[u8]]| RowIdMask::from_arrow(&items.to_vec().into()).unwrap_err().to_string();
    let (empty, five) = (bytes("00000000"), bytes(FIVE));
    assert!(error(&[&empty]).contains("1 items"));
    (0..five.len()).for_each(|length| assert!(error(&[&empty, &five[..length]]).contains("cut short")));
    for (hex, why) in [
        ("02000000 07000000 00000000 07000000 00000000", "out of order"),
        ("02000000 07000000 00000000 06000000 00000000", "out of order"),
        ("ffffffff", "cut short"),
        ("00000000 00", "bytes follow"),
        ("01000000 00000000 04000000 00000000", "not valid"),
        ("01000000 00000000 13000000 3a300000 01000000 00000000 10000000 0500 00", "longer than"),
    ] {
        assert!(error(&[&bytes(hex), &empty]).contains(why), "{hex}");
    }
}

#[test]
fn a_whole_fragment_with_a_row_missing_stays_small() {
    let mut rows = RowIdTreeMap::new();
    rows.insert_range(3 << 32..4 << 32);
    let (whole, id) = (rows.clone(), (3 << 32) + 9);
    assert!(RowIdMask::from_allowed(whole.clone()).deep_size() < 200);
    assert!(rows.remove(id) && !rows.remove(id) && !rows.contains(id) && rows.contains(id + 1));
    assert_eq!((rows.len(), &rows), ((1 << 32) - 1, &(whole.clone() - &set(&[id]))));
    for rows in [rows.clone(), whole.clone() - &set(&[id])] {
        let mask = RowIdMask::from_arrow(&RowIdMask::from_allowed(rows).into_arrow()).unwrap();
        assert!((1 << 20..8 << 20).contains(&mask.deep_size()));
    }
    assert!(rows.insert(id));
    assert_eq!(rows.encode(), whole.encode());
    rows.remove_fragment(3);
    rows.insert_range(5..5);
    rows.insert_range(..0);
    assert!(rows.is_empty());
    rows.insert_range(u64::MAX - 1..);
    assert_eq!(rows, set(&[u64::MAX - 1, u64::MAX]));
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn a_set_matches_a_model(steps in vec((0..6, vec((1u64 << 32) - 12..(1 << 32) + 12, 2..8)), 0..30)) {
        let (mut rows, mut model) = (RowIdTreeMap::new(), BTreeSet::new());
        for (step, ids) in steps {
            let other = BTreeSet::from_iter(ids.iter().copied());
            match step {
                0 => prop_assert_eq!(rows.insert(ids[0]), model.insert(ids[0])),
                1 => prop_assert_eq!(rows.remove(ids[0]), model.remove(&ids[0])),
                2 => {
                    rows.insert_range(ids[0]..ids[1]);
                    model.extend(ids[0]..ids[1]);
                }
                3 => (rows, model) = (rows | &set(&ids), &model | &other),
                4 => (rows, model) = (rows & &set(&ids), &model & &other),
                _ => (rows, model) = (rows - &set(&ids), &model - &other),
            }
            let fragments = BTreeSet::from_iter(model.iter().map(|id| (id >> 32) as u32));
            prop_assert!(rows.fragments().eq(fragments) && model.iter().all(|&id| rows.contains(id)));
            prop_assert_eq!(rows.len(), model.len() as u64);
            prop_assert_eq!(&RowIdTreeMap::decode(&rows.encode()).unwrap(), &rows);
        }
    }

    #[test]
    fn no_damage_makes_decoding_panic(ids in vec(0..3u64 << 32, 0..20), damage in vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut rows = set(&ids);
        rows.insert_range(100..5000);
        let mut bytes = rows.encode();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        if let Ok(read) = RowIdTreeMap::decode(&bytes) {
            prop_assert_eq!(RowIdTreeMap::decode(&read.encode()), Ok(read));
        }
    }
}
