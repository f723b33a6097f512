//! What encryption costs: the same load on an embedded store, with a keyring and without.

use std::time::Duration;

use onceward::{Builder, Keyring, Store};
use onceward_benches::interleave;
use onceward_benches::keys::Mix;
use onceward_benches::load::{Callers, Load, Until};
use onceward_benches::peers::onceward::Onceward;

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_secs(2);

fn main() {
    for (callers, result_bytes) in [(Callers::Tasks(1024), 256), (Callers::Tasks(64), 64 << 10)] {
        let measure = |builder: Builder| {
            let load = Load::new(callers, Mix::Fresh, result_bytes, Until::Elapsed(ROUND));
            load.run(&Onceward::new(builder))
        };
        let encrypted = || measure(Store::builder().encryption(Keyring::new([7; 32])));
        let name = format!("{callers}, {result_bytes} bytes, encrypted");
        interleave(
            ROUNDS,
            &[(&name, &encrypted), ("in clear text", &|| measure(Store::builder()))],
        );
    }
}
