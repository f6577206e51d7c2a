//! What the proofs make of real launches, from the folder that `CAPSAN_LAUNCHES` names.

use std::path::{Path, PathBuf};

use capsan_capability::{Capability, Permissions};
use capsan_instrument::{Cover, Kernel, LaunchInputs, Options, Proved, Resolved, Site, Source, Twin};
use serde_json::Value;

struct Recorded {
    twin: Twin,
    record: Value,
}

fn folder() -> Option<PathBuf> {
    let folder = std::env::var_os("CAPSAN_LAUNCHES").filter(|name| !name.is_empty());
    if folder.is_none() {
        eprintln!("skipped: CAPSAN_LAUNCHES names no folder of recorded launches");
    }
    folder.map(PathBuf::from)
}

/// At least one launch, each with a twin. `options` gives those of a launch's twin, or none to leave the launch out.
fn recorded(folder: &Path, options: fn(&Value) -> Option<Options>) -> Vec<Recorded> {
    let (mut launches, mut frameworks) = (Vec::new(), Vec::from_iter(folder.read_dir().unwrap().flatten()));
    frameworks.sort_by_key(|framework| framework.path());
    for framework in frameworks.iter().map(|framework| framework.path()).filter(|path| path.is_dir()) {
        let read = |name: &str| std::fs::read_to_string(framework.join(name)).unwrap();
        for line in read("launches.jsonl").lines() {
            let record: Value = serde_json::from_str(line).unwrap();
            let Some(options) = options(&record) else { continue };
            let source = Source::new(vec![read(record["ptx"].as_str().unwrap())]).unwrap();
            let twin = source.twin(record["kernel"].as_str().unwrap(), &options).unwrap();
            launches.push(Recorded { twin, record });
        }
    }
    assert!(!launches.is_empty(), "no launch is recorded");
    launches
}

fn triple(value: &Value) -> [u32; 3] {
    [0, 1, 2].map(|axis| value[axis].as_u64().unwrap() as u32)
}

impl Recorded {
    fn kernel(&self) -> &Kernel {
        &self.twin.kernels[0]
    }

    /// Whether ranges prove the launch when every buffer is cut to `1 / divisor` of its size.
    fn is_proved(&self, divisor: u64) -> bool {
        let (kernel, record) = (self.kernel(), &self.record);
        let mut arguments = vec![0; kernel.parameters.last().unwrap().end as usize];
        for (range, text) in kernel.parameters.iter().zip(record["params"].as_array().unwrap()) {
            let byte = |at: usize| u8::from_str_radix(&text.as_str().unwrap()[2 * at..][..2], 16).unwrap();
            range.clone().enumerate().for_each(|(at, place)| arguments[place as usize] = byte(at));
        }
        let find = |pointer: u64| {
            let objects = record["allocations"].as_array().unwrap().iter().map(|allocation| {
                let base = u64::from_str_radix(&allocation["base"].as_str().unwrap()[2..], 16).unwrap();
                (base, allocation["size"].as_u64().unwrap())
            });
            let object = objects.into_iter().find(|&(base, size)| (base..base + size).contains(&pointer));
            let capability = object.map(|(base, size)| Capability::new(base, size / divisor, Permissions::ALL));
            Resolved { capability: capability.unwrap_or_default(), pointer, ..Resolved::default() }
        };
        let roots: Vec<_> = kernel.roots.iter().map(|root| root.resolve(&arguments, find)).collect();
        let launch = LaunchInputs {
            grid: triple(&record["grid"]),
            block: triple(&record["block"]),
            dynamic_shared: record["dynamic_shared"].as_u64().unwrap() as u32,
            arguments: &arguments,
            roots: &roots,
        };
        kernel.is_covered && kernel.evaluate(&launch, &mut Vec::new()).proved() == Proved::Grid
    }
}

#[test]
fn ranges_prove_the_launches_that_depend_on_no_data_but_none_with_half_its_buffers() {
    let Some(folder) = folder() else { return };
    let mut launches = recorded(&folder, |_| Some(Options::default()));
    for launch in &launches {
        assert!(!launch.is_proved(2), "{}", launch.record["ptx"]);
    }
    let all = launches.len();
    launches.retain(|one| one.kernel().is_repeatable);
    assert!(launches.len() * 100 >= all * 80, "{} of {all} depend on no data", launches.len());
    let missed: Vec<_> = launches.iter().filter(|one| !one.is_proved(1)).map(|one| &one.record["ptx"]).collect();
    assert!(missed.len() * 100 <= launches.len() * 5, "of {}, these are not proved: {missed:#?}", launches.len());
}

#[test]
fn the_triton_matmul_keeps_no_check_of_shared_memory() {
    let Some(folder) = folder() else { return };
    let of_matmul = |record: &Value| {
        let dynamic_shared = record["dynamic_shared"].as_u64().map(|bytes| bytes as u32);
        let options = Options { block: Some(triple(&record["block"])), dynamic_shared, ..Options::default() };
        (record["kernel"] == "matmul").then_some(options)
    };
    for matmul in recorded(&folder, of_matmul) {
        let is_kept = |site: &&Site| matches!(&site.cover, Cover::Checked(_, root) if root.contains("smem"));
        let kept: Vec<_> = matmul.twin.sites.iter().filter(is_kept).map(|site| site.ptx_line).collect();
        assert_eq!(kept, [0_u32; 0]);
        assert!(matmul.twin.sites.iter().any(|site| site.instruction.starts_with("wgmma")));
    }
}
