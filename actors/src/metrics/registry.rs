//! An engine's own recorder. Unlike the usual exporter's, its series can be read and removed, so that they go with their flow.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics::{Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;

use super::{ALL, Metric};

/// Every histogram is of seconds.
const BOUNDS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0];

#[derive(Clone, Copy, Default)]
struct Buckets {
    /// The last is for what exceeds every bound.
    counts: [u64; BOUNDS.len() + 1],
    sum: f64,
}

#[derive(Default)]
struct Distribution(Mutex<Buckets>);

impl HistogramFn for Distribution {
    fn record(&self, value: f64) {
        let mut buckets = self.0.lock();
        buckets.counts[BOUNDS.partition_point(|&bound| bound < value)] += 1;
        buckets.sum += value;
    }
}

#[derive(Clone)]
enum Series {
    Counter(Arc<AtomicU64>),
    /// The bits of a float.
    Gauge(Arc<AtomicU64>),
    Histogram(Arc<Distribution>),
}

type Labels = Vec<(String, String)>;

/// Every series, by its metric's name and its labels.
#[derive(Default)]
pub struct Registry(Mutex<BTreeMap<String, BTreeMap<Labels, Series>>>);

fn has(labels: &Labels, name: &str, value: &str) -> bool {
    labels.iter().any(|label| label.0 == name && label.1 == value)
}

fn line(out: &mut String, name: &str, labels: &[(String, String)], value: f64) {
    let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let labels = Vec::from_iter(labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))));
    let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
    _ = writeln!(out, "{name}{labels} {}", spelled(value));
}

fn spelled(value: f64) -> String {
    match value {
        f64::INFINITY => "+Inf".to_owned(),
        f64::NEG_INFINITY => "-Inf".to_owned(),
        _ => value.to_string(),
    }
}

impl Registry {
    fn series(&self, key: &Key, new: Series) -> Series {
        let labels = key.labels().map(|label| (label.key().to_owned(), label.value().to_owned())).collect();
        self.0.lock().entry(key.name().to_owned()).or_default().entry(labels).or_insert(new).clone()
    }

    /// Removes the series that have this label. Their handles go on working, unseen.
    pub fn remove(&self, label: &str, value: &str) {
        self.0.lock().retain(|_, family| {
            family.retain(|labels, _| !has(labels, label, value));
            !family.is_empty()
        });
    }

    /// The value of a gauge that has this label.
    pub fn gauge_value(&self, metric: Metric, label: &str, value: &str) -> Option<f64> {
        match self.0.lock().get(metric.name)?.iter().find(|(labels, _)| has(labels, label, value))? {
            (_, Series::Gauge(bits)) => Some(f64::from_bits(bits.load(Relaxed))),
            _ => None,
        }
    }

    /// All series, in Prometheus's text format.
    pub fn render(&self) -> String {
        let (families, mut out) = (self.0.lock().clone(), String::new());
        for Metric { name, help } in ALL {
            let Some(family) = families.get(*name) else { continue };
            let kind = match family.values().next() {
                Some(Series::Histogram(_)) => "histogram",
                // The `metrics` crate has no counter of fractions, so one of seconds is a gauge that only rises.
                _ if name.ends_with("_total") => "counter",
                _ => "gauge",
            };
            _ = writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for (labels, series) in family {
                match series {
                    Series::Counter(count) => line(&mut out, name, labels, count.load(Relaxed) as f64),
                    Series::Gauge(bits) => line(&mut out, name, labels, f64::from_bits(bits.load(Relaxed))),
                    Series::Histogram(distribution) => {
                        let (Buckets { counts, sum }, mut below) = (*distribution.0.lock(), 0);
                        for (count, bound) in counts.iter().zip(BOUNDS.into_iter().chain([f64::INFINITY])) {
                            below += count;
                            let labels = [&labels[..], &[("le".to_owned(), spelled(bound))]].concat();
                            line(&mut out, &format!("{name}_bucket"), &labels, below as f64);
                        }
                        line(&mut out, &format!("{name}_sum"), labels, sum);
                        line(&mut out, &format!("{name}_count"), labels, below as f64);
                    }
                }
            }
        }
        out
    }
}

impl Recorder for Registry {
    // The help texts are in `ALL`.
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let Series::Counter(count) = self.series(key, Series::Counter(Arc::default())) else {
            return Counter::noop();
        };
        Counter::from_arc(count)
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        let Series::Gauge(bits) = self.series(key, Series::Gauge(Arc::default())) else {
            return Gauge::noop();
        };
        Gauge::from_arc(bits)
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        let Series::Histogram(distribution) = self.series(key, Series::Histogram(Arc::default())) else {
            return Histogram::noop();
        };
        Histogram::from_arc(distribution)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::{COMMIT_LATENCY, Metrics, ROWS_OUT};

    #[test]
    fn a_bucket_holds_its_bound_and_labels_are_escaped_and_removed() {
        let registry = Arc::new(Registry::default());
        let metrics = Metrics::new(Arc::clone(&registry) as _);
        let odd = metrics.labelled("flow", "a\\\"\n");
        [0.001, 0.002, 31.0].into_iter().for_each(|value| odd.histogram(COMMIT_LATENCY).record(value));
        metrics.labelled("flow", "b").counter(ROWS_OUT).increment(2);
        for (bound, count) in [("0.001", 1), ("0.0025", 2), ("30", 2), ("+Inf", 3)] {
            let line = format!(r#"_bucket{{flow="a\\\"\n",le="{bound}"}} {count}"#);
            assert!(registry.render().contains(&line), "{}", registry.render());
        }
        registry.remove("flow", "a\\\"\n");
        assert_eq!(
            Vec::from_iter(registry.render().lines().skip(1)),
            ["# TYPE tidegate_rows_out_total counter", "tidegate_rows_out_total{flow=\"b\"} 2"]
        );
    }
}
