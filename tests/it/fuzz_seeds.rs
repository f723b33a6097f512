use std::path::Path;

#[test]
fn each_fuzz_target_passes_on_its_saved_seeds() {
    for (name, target) in onceward_testkit::fuzz::TARGETS {
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/seeds").join(name);
        let seeds = crate::support::files_in(seeds);
        assert!(seeds.len() >= 4, "{name}");
        seeds.values().for_each(|seed| target(seed));
    }
}
