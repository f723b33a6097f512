//! The callers.

use std::fmt;
use std::sync::{Arc, Barrier, OnceLock};
use std::time::{Duration, Instant};

use crate::keys::{Keys, Mix};
use crate::peers::Peer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callers {
    /// Each sends its next request as soon as it has an answer.
    Threads(u32),
    Tasks(u32),
    /// 64 threads send this many requests a second. Latency counts from when each was due.
    Paced(u32),
}

const PACED_THREADS: u32 = 64;

impl Callers {
    pub fn count(self) -> u32 {
        match self {
            Self::Threads(count) | Self::Tasks(count) => count,
            Self::Paced(_) => PACED_THREADS,
        }
    }
}

impl fmt::Display for Callers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Threads(1) => write!(f, "1 caller"),
            Self::Threads(count) => write!(f, "{count} threads"),
            Self::Tasks(count) => write!(f, "{count} tasks"),
            Self::Paced(rate) => write!(f, "{rate} a second"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Until {
    Elapsed(Duration),
    KeysIssued(u64),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Measured {
    pub per_second: f64,
    /// p50, p99 and p99.9.
    pub latency_ms: [f64; 3],
}

impl Measured {
    /// The median of each figure.
    pub fn median(runs: &[Self]) -> Self {
        let median = |figure: &dyn Fn(&Self) -> f64| {
            let mut figures: Vec<f64> = runs.iter().map(figure).collect();
            figures.sort_by(f64::total_cmp);
            figures[figures.len() / 2]
        };
        let latency_ms = [0, 1, 2].map(|index| median(&|run| run.latency_ms[index]));
        Self { per_second: median(&|run| run.per_second), latency_ms }
    }
}

#[derive(Clone)]
pub struct Load {
    pub callers: Callers,
    pub keys: Arc<Keys>,
    pub result: Arc<[u8]>,
    pub until: Until,
}

/// One caller's latencies.
struct Stopwatch {
    /// A list, because a thousand histograms would crowd the store out of the CPU's cache.
    latencies_ns: Vec<u32>,
    began: Instant,
    sent: Instant,
}

impl Stopwatch {
    fn new(began: Instant) -> Self {
        Self { latencies_ns: Vec::new(), began, sent: Instant::now() }
    }

    fn answered(&mut self) {
        let now = Instant::now();
        self.latencies_ns.push((now - self.sent).as_nanos().try_into().unwrap_or(u32::MAX));
        self.sent = now;
    }
}

impl Load {
    pub fn new(callers: Callers, mix: Mix, result_bytes: usize, until: Until) -> Self {
        let mut result = vec![0; result_bytes];
        fastrand::Rng::with_seed(0).fill(&mut result);
        Self { callers, keys: Arc::new(Keys::new(mix, 0)), result: result.into(), until }
    }

    fn goes_on(&self, watch: &Stopwatch) -> bool {
        match self.until {
            Until::Elapsed(duration) => watch.sent - watch.began < duration,
            Until::KeysIssued(count) => self.keys.issued() < count,
        }
    }

    pub fn run(&self, peer: &dyn Peer) -> Measured {
        let watches = match self.callers {
            Callers::Threads(count) => self.on_threads(peer, count, None),
            Callers::Paced(rate) => {
                let interval = Duration::from_secs(1) * PACED_THREADS / rate;
                self.on_threads(peer, PACED_THREADS, Some(interval))
            }
            Callers::Tasks(count) => self.on_tasks(peer, count),
        };
        let mut all: Vec<u32> =
            watches.iter().flat_map(|watch| &watch.latencies_ns).copied().collect();
        all.sort_unstable();
        let began = watches.iter().map(|watch| watch.began).min().expect("a caller");
        let ended = watches.iter().map(|watch| watch.sent).max().expect("a caller");
        // On a busy machine, a short warm-up can be over before any caller has started.
        let latency_ms = [0.5, 0.99, 0.999].map(|quantile| {
            all.get((all.len() as f64 * quantile) as usize)
                .map_or(f64::NAN, |ns| f64::from(*ns) / 1e6)
        });
        Measured { per_second: all.len() as f64 / (ended - began).as_secs_f64(), latency_ms }
    }

    fn on_threads(
        &self,
        peer: &dyn Peer,
        count: u32,
        interval: Option<Duration>,
    ) -> Vec<Stopwatch> {
        let ready = Barrier::new(count as usize);
        // Busy threads keep others from starting, so with a clock each the run would go on and on.
        let began = OnceLock::new();
        let call = |index: u32| {
            let (mut request, mut rng) =
                (peer.for_thread(), fastrand::Rng::with_seed(index.into()));
            ready.wait();
            let mut watch = Stopwatch::new(*began.get_or_init(Instant::now));
            let mut due = watch.sent + interval.unwrap_or_default() * index / count;
            while self.goes_on(&watch) {
                if let Some(interval) = interval {
                    std::thread::sleep(due.saturating_duration_since(Instant::now()));
                    (watch.sent, due) = (due, due + interval);
                }
                request(&self.keys.next(&mut rng), &self.result);
                watch.answered();
            }
            watch
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..count).map(|index| scope.spawn(move || call(index))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a caller failed")).collect()
        })
    }

    fn on_tasks(&self, peer: &dyn Peer, count: u32) -> Vec<Stopwatch> {
        let runtime = tokio::runtime::Runtime::new().expect("a runtime");
        let request = peer.for_tasks(&runtime).expect("this peer has no async client");
        let began = Instant::now();
        let call = |index: u32| {
            let (load, request) = (self.clone(), request.clone());
            runtime.spawn(async move {
                let (mut watch, mut rng) =
                    (Stopwatch::new(began), fastrand::Rng::with_seed(index.into()));
                while load.goes_on(&watch) {
                    request.send(&load.keys.next(&mut rng), &load.result).await;
                    watch.answered();
                }
                watch
            })
        };
        let tasks: Vec<_> = (0..count).map(call).collect();
        tasks.into_iter().map(|task| runtime.block_on(task).expect("a caller failed")).collect()
    }
}
