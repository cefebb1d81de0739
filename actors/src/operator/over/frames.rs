//! The kernel: the frames of some rows, and an aggregate over each.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array, new_null_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Int64Type};

use super::{Edge, Over};
use crate::Result;
use crate::operator::aggregate::{Accumulators, Call, Function, Slot};
use crate::state::{RowCodec, put_piece, take_piece};

/// Frames are folded row by row up to this many times the number of rows.
const DIRECT_FACTOR: usize = 24;
const PAIRS_AT_ONCE: usize = 1 << 14;

/// Folds the rows `frames[i]` of `columns` into group i of `results`, which has the one `call`.
pub(crate) fn aggregate_frames(
    call: &Call,
    columns: &[ArrayRef],
    frames: &[Range<usize>],
    results: &mut Accumulators,
) -> Result<()> {
    let rows = frames.iter().map(|frame| frame.end).max().unwrap_or(0);
    let has_large_state = call.keeps_values()
        || matches!(
            call.function,
            Function::Fold(_) | Function::ApproxDistinct | Function::ApproxPercentile(_)
        );
    if has_large_state || frames.iter().map(Range::len).sum::<usize>() <= DIRECT_FACTOR * rows {
        let used: Vec<_> =
            call.arguments.iter().map(|(column, _)| column).chain(&call.filter).chain(&call.order).collect();
        let mut pairs = (0..)
            .zip(frames)
            .flat_map(|(slot, frame)| frame.clone().map(move |row| (slot, row as u32)))
            .peekable();
        while pairs.peek().is_some() {
            let (slots, rows): (Vec<Slot>, Vec<u32>) = pairs.by_ref().take(PAIRS_AT_ONCE).unzip();
            let (rows, mut picked) =
                (UInt32Array::from(rows), vec![new_null_array(&DataType::Null, 0); columns.len()]);
            for &&column in &used {
                picked[column] = take(&columns[column], &rows, None)?;
            }
            results.update(&slots, &picked)?;
        }
        return Ok(());
    }
    // Group i of `level` holds the `width` rows from row i. A frame takes one piece for each bit of its length.
    let (mut all, mut next): (Vec<Slot>, Vec<_>) =
        ((0..rows as Slot).collect(), frames.iter().map(|frame| frame.start).collect());
    let mut level = Accumulators::new([call.clone()], rows)?;
    level.update(&all, &columns.iter().map(|column| column.slice(0, rows)).collect::<Vec<_>>())?;
    let (longest, mut width) = (frames.iter().map(Range::len).max().unwrap_or(0), 1);
    loop {
        let slots: Vec<Slot> =
            (0..).zip(frames).filter(|(_, frame)| frame.len() & width != 0).map(|(slot, _)| slot).collect();
        let pieces: Vec<Slot> = slots.iter().map(|&slot| next[slot as usize] as Slot).collect();
        slots.iter().for_each(|&slot| next[slot as usize] += width);
        results.merge(&slots, &level.state(&pieces)?)?;
        if 2 * width > longest {
            return Ok(());
        }
        let later = level.state(&all[width..])?;
        all.truncate(all.len() - width);
        level.merge(&all, &later)?;
        width *= 2;
    }
}

/// Consecutive rows of one partition.
pub(super) struct Stretch {
    pub(super) rows: Range<usize>,
    /// The rows that need results. Those that have to wait for later rows are taken off its end.
    pub(super) wanted: Range<usize>,
    /// Whether no later row can be in their frames.
    pub(super) is_complete: bool,
    /// For each call whose frame has no start, its state over the rows before these; empty at first.
    /// The kernel moves it on, and the start of `rows` with it, past the rows that no later frame needs.
    pub(super) carry: Vec<u8>,
}

pub(super) struct Kernel {
    over: Over,
    pub(super) values: RowCodec,
    states: Vec<RowCodec>,
    uses_peers: bool,
}

/// What frames are measured in.
struct Measures {
    /// Each row's peers.
    peers: Vec<Range<usize>>,
    distances: Vec<i128>,
}

impl Measures {
    /// The first row of a frame or, for its end, the row after its last.
    fn edge(&self, edge: Edge, is_end: bool, row: usize, rows: &Range<usize>) -> usize {
        match edge {
            Edge::Unbounded if is_end => rows.end,
            Edge::Unbounded => rows.start,
            Edge::Rows(offset) => {
                (row + usize::from(is_end)).saturating_add_signed(offset as isize).clamp(rows.start, rows.end)
            }
            Edge::Peers if is_end => self.peers[row].end,
            Edge::Peers | Edge::BeforePeers => self.peers[row].start,
            Edge::Range(offset) => {
                let limit = self.distances[row] + i128::from(offset) + i128::from(is_end);
                rows.start + self.distances[rows.clone()].partition_point(|&distance| distance < limit)
            }
        }
    }
}

impl Kernel {
    pub(super) fn new(over: &Over) -> Result<Self> {
        Ok(Self {
            values: RowCodec::for_values(&over.types)?,
            states: over
                .calls
                .iter()
                .map(|framed| RowCodec::for_values(&framed.call.state_types()?))
                .collect::<Result<_>>()?,
            uses_peers: over.calls.iter().any(|framed| {
                matches!(framed.end, Edge::Peers | Edge::BeforePeers) || framed.start == Edge::Peers
            }),
            over: over.clone(),
        })
    }

    fn measure(&self, columns: &[ArrayRef], orders: &[&[u8]], stretches: &[Stretch]) -> Measures {
        let mut peers = Vec::with_capacity(orders.len());
        for run in stretches.iter().flat_map(|stretch| orders[stretch.rows.clone()].chunk_by(|a, b| a == b)) {
            peers.resize(peers.len() + run.len(), peers.len()..peers.len() + run.len());
        }
        let distances = self.over.distance.map(|distance| {
            let null = if distance.nulls_first { -1 << 100 } else { 1 << 100 };
            columns[distance.column]
                .as_primitive::<Int64Type>()
                .iter()
                .map(|value| value.map_or(null, i128::from))
                .collect()
        });
        Measures { peers, distances: distances.unwrap_or_default() }
    }

    /// The values of `rows`, which are (sort key, values), and the results of the wanted ones. The stretches cover the rows, in order.
    pub(super) fn evaluate(
        &self,
        rows: &[(&[u8], &[u8])],
        stretches: &mut [Stretch],
    ) -> Result<(Vec<ArrayRef>, Vec<ArrayRef>)> {
        let values = self.values.decode(rows.iter().map(|row| row.1))?;
        let measures = self.measure(&values, &rows.iter().map(|row| row.0).collect::<Vec<_>>(), stretches);
        let leads: BooleanArray =
            measures.peers.iter().enumerate().map(|(row, peers)| Some(peers.start == row)).collect();
        let columns = [&values[..], &[Arc::new(leads) as ArrayRef]].concat();
        let calls = &self.over.calls;

        let mut needed_from = Vec::new();
        for Stretch { rows, wanted, is_complete, .. } in stretches.iter_mut() {
            let waits =
                |row| calls.iter().any(|framed| measures.edge(framed.end, true, row, rows) == rows.end);
            while !*is_complete && wanted.end > wanted.start && waits(wanted.end - 1) {
                wanted.end -= 1;
            }
            let reach = |last| {
                let edges = calls.iter().flat_map(|framed| [(framed.start, false), (framed.end, true)]);
                let first = edges
                    .filter(|&edge| edge != (Edge::Unbounded, false))
                    .map(|(edge, is_end)| measures.edge(edge, is_end, last, rows));
                let first = first.fold(wanted.end, usize::min);
                if self.uses_peers && first < rows.end { measures.peers[first].start } else { first }
            };
            needed_from.push(wanted.clone().last().map_or(rows.start, reach));
        }

        let (mut results, mut carries) = (Vec::new(), vec![Vec::new(); stretches.len()]);
        let mut carried: Vec<&[u8]> = stretches.iter().map(|stretch| &stretch.carry[..]).collect();
        for (framed, codec) in calls.iter().zip(&self.states) {
            let (mut frames, mut owners) = (Vec::new(), Vec::new());
            for (owner, Stretch { rows, wanted, .. }) in stretches.iter().enumerate() {
                let frame = |row| {
                    measures.edge(framed.start, false, row, rows)..measures.edge(framed.end, true, row, rows)
                };
                frames.extend(wanted.clone().map(frame));
                owners.resize(frames.len(), owner);
            }
            let slots: Vec<Slot> = (0..frames.len() as Slot).collect();
            let mut accumulators = Accumulators::new([framed.call.clone()], frames.len())?;
            if framed.start == Edge::Unbounded {
                frames.extend(
                    stretches.iter().zip(&needed_from).map(|(stretch, &from)| stretch.rows.start..from),
                );
                owners.extend(0..stretches.len());
                accumulators.resize(frames.len());
                let states = carried
                    .iter_mut()
                    .map(|carry| (!carry.is_empty()).then(|| take_piece(carry)).transpose())
                    .collect::<Result<Vec<_>>>()?;
                let (slots, states): (Vec<Slot>, Vec<_>) =
                    (0..).zip(&owners).filter_map(|(slot, &owner)| Some((slot, states[owner]?))).unzip();
                accumulators.merge(&slots, &codec.decode(states)?)?;
            }
            aggregate_frames(&framed.call, &columns, &frames, &mut accumulators)?;
            results.extend(accumulators.finish(&slots)?);
            let extra: Vec<Slot> = (slots.len() as Slot..frames.len() as Slot).collect();
            let states = codec.encode(&accumulators.state(&extra)?, extra.len())?;
            (0..states.len()).for_each(|owner| put_piece(&mut carries[owner], states.value(owner)));
        }
        for ((stretch, carry), from) in stretches.iter_mut().zip(carries).zip(needed_from) {
            (stretch.carry, stretch.rows.start) = (carry, from);
        }
        Ok((values, results))
    }
}
