//! The queries of `queries.txt` as circuits. Where the input only gains rows, they use the aggregate that counts on it.

use std::cmp::Ordering;

use dbsp::operator::{CmpFunc, Max};
use dbsp::utils::{Tup2, Tup3, Tup4, Tup6, Tup7, Tup9};

use super::{Events, Keyed, Record, Steps, consume, run};

const DAY_MS: i64 = 86_400_000;

/// Bidder, price, channel, url, time and extra.
type Bid = Tup6<i64, i64, String, String, i64, String>;

fn bid(record: &Record) -> (i64, Bid) {
    let (number, text) = (|field| record.number(field), |field| record.text(field));
    (number(0), Tup6(number(1), number(2), text(3), text(4), record.time(5), text(6)))
}

fn run_one<K: dbsp::DBData, V: dbsp::DBData>(input: Steps<K, V>, build: fn(Keyed<K, V>, Keyed<i64, i64>)) {
    run(input, Vec::new(), build);
}

fn q3(events: &Events) {
    let auctions = events.read("auction", |a| (a.number(7), Tup2(a.number(0), a.number(8))));
    let people = events.read("person", |p| (p.number(0), Tup3(p.text(1), p.text(4), p.text(5))));
    run(auctions, people, |auctions, people| {
        let auctions = auctions.filter(|(_, auction)| auction.1 == 10);
        let people = people.filter(|(_, person)| ["OR", "ID", "CA"].contains(&person.2.as_str()));
        consume(
            auctions.join_index(&people, |_, auction, person| Some((auction.0, person.clone()))),
            |id, _| *id,
        );
    });
}

fn q4(events: &Events) {
    let auctions = events.read("auction", |a| (a.number(0), Tup3(a.time(5), a.time(6), a.number(8))));
    let bids = events.read("bid", |b| (b.number(0), Tup2(b.number(2), b.time(5))));
    run(auctions, bids, |auctions, bids| {
        let valid = auctions.join_index(&bids, |&id, &Tup3(from, to, category), &Tup2(price, time)| {
            (from..=to).contains(&time).then_some((Tup2(id, category), price))
        });
        let sold = valid.chain_aggregate(|&price, _| price, |top: i64, &price, _| top.max(price));
        let means = sold
            .map_index(|(key, &price)| (key.1, price))
            .aggregate_linear_postprocess(|&price| Tup2(price, 1i64), |Tup2(sum, count)| sum / count);
        consume(means, |_, mean| *mean);
    });
}

fn q5(events: &Events) {
    run_one(events.read("bid", |b| (b.number(0), b.time(5))), |bids, _| {
        // A pane's equal rows become one with a weight, before they are copied to its five windows.
        let panes = bids.map(|(&auction, time)| Tup2(time / 2000, auction));
        let windows =
            panes.flat_map(|&Tup2(pane, auction)| (0..5).map(move |back| Tup2(pane - back, auction)));
        let counts = windows.weighted_count();
        let most = counts.map_index(|(key, &count)| (key.0, count)).aggregate(Max);
        let hottest = counts.map_index(|(key, &count)| (Tup2(key.0, count), key.1)).join_index(
            &most.map_index(|(&window, &count)| (Tup2(window, count), ())),
            |key, &auction, ()| Some((auction, key.1)),
        );
        consume(hottest, |_, count| *count);
    });
}

fn q17(events: &Events) {
    run_one(events.read("bid", |b| (Tup2(b.number(0), b.time(5) / DAY_MS), b.number(2))), |bids, _| {
        type Totals = Tup7<i64, i64, i64, i64, i64, i64, i64>;
        fn add(Tup7(all, low, mid, high, least, top, sum): Totals, &price: &i64, copies: i64) -> Totals {
            let band = |range: std::ops::Range<i64>| copies * i64::from(range.contains(&price));
            let Tup4(all, low, mid, high) = Tup4(
                all + copies,
                low + band(0..10_000),
                mid + band(10_000..1_000_000),
                high + band(1_000_000..i64::MAX),
            );
            Tup7(all, low, mid, high, least.min(price), top.max(price), sum + copies * price)
        }
        let first = |price: &i64, copies| add(Tup7(0, 0, 0, 0, i64::MAX, i64::MIN, 0), price, copies);
        consume(bids.chain_aggregate(first, add), |_, totals| totals.6);
    });
}

struct HighestFirst;

impl CmpFunc<Bid> for HighestFirst {
    fn cmp(left: &Bid, right: &Bid) -> Ordering {
        right.1.cmp(&left.1).then_with(|| left.cmp(right))
    }
}

fn q19(events: &Events) {
    run_one(events.read("bid", bid), |bids, _| {
        let top = bids
            .topk_row_number_custom_order::<HighestFirst, _, _>(10, |place, bid| Tup2(place, bid.clone()));
        consume(top, |_, ranked| ranked.1.1);
    });
}

fn q20(events: &Events) {
    let auctions = events.read("auction", |a| {
        let (number, text) = (|field| a.number(field), |field| a.text(field));
        (
            number(0),
            Tup9(text(1), text(2), number(3), number(4), a.time(5), a.time(6), number(7), number(8), text(9)),
        )
    });
    run(events.read("bid", bid), auctions, |bids, auctions| {
        let auctions = auctions.filter(|(_, auction)| auction.7 == 10);
        let pairs =
            bids.join_index(&auctions, |&id, bid, auction| Some((id, Tup2(bid.clone(), auction.clone()))));
        consume(pairs, |_, pair| pair.0.1);
    });
}

pub(super) fn run_query(name: &str, events: &Events) {
    match name {
        "q3" => q3(events),
        "q4" => q4(events),
        "q5" => q5(events),
        "q17" => q17(events),
        "q19" => q19(events),
        "q20" => q20(events),
        _ => panic!("there is no circuit for {name}"),
    }
}
