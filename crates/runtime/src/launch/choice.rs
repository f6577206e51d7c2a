//! The cheapest sound way to run one launch.

use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};

use capsan_cuda_abi::*;
use capsan_events::Gap;
use capsan_instrument::Repeatable;

use super::Arguments;
use super::proof::{ProvedUses, Verdict};
use crate::code::{Loaded, Twins, Wanted};

/// How far checks are removed. Tests set it with `CAPSAN_TEST_REMOVAL`, to show that it never changes a verdict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Removal {
    /// `none`: every check stays.
    None,
    /// `static`: those go that rewriting proves.
    Static,
    /// `eager`: every level, with each better twin made at once.
    Eager,
    /// Every level, with better twins only where they pay.
    Default,
}

/// All of a launch but its kernel and arguments that its addresses can depend on.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// Blocks.
    pub grid: [u32; 3],
    /// Threads in each.
    pub block: [u32; 3],
    /// Blocks in a cluster, or zeros.
    pub cluster: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub shared: u32,
    /// Whether an earlier launch says nothing of this one, as when the device picks the size of each cluster.
    pub is_unrepeatable: bool,
}

/// What to launch.
pub enum Run {
    /// The original, which is proved safe.
    Original,
    /// A twin.
    Twin(Loaded),
    /// The original, for want of a twin.
    Unchecked(Gap),
}

/// How to run a launch.
pub struct Choice {
    /// What to launch.
    pub run: Run,
    /// Where the launch that proved this one used its roots.
    pub proved_uses: Option<Arc<ProvedUses>>,
    /// Whether to propose the launch as a proof, under the key that is in the arguments.
    pub would_prove: bool,
}

/// How far checks are removed in this process.
#[inline]
pub fn removal() -> Removal {
    static REMOVAL: LazyLock<Removal> = LazyLock::new(|| match std::env::var("CAPSAN_TEST_REMOVAL").as_deref() {
        Ok("none") => Removal::None,
        Ok("static") => Removal::Static,
        Ok("eager") => Removal::Eager,
        _ => Removal::Default,
    });
    *REMOVAL
}

/// Chooses for a launch whose roots are resolved, and which is expected to run `times` times.
#[inline]
pub fn choose(
    twins: &Arc<Twins>,
    shape: &Shape,
    arguments: &mut Arguments,
    wants_evidence: bool,
    times: u64,
) -> Choice {
    let only = |run| Choice { run, proved_uses: None, would_prove: false };
    let kernel = twins.general.kernel;
    if twins.is_whole() {
        return only(Run::Twin(twins.general));
    }
    if kernel.unresolved(&arguments.roots).next().is_some() {
        return only(twins.open(|| kernel.unresolved(&arguments.roots)).map_or_else(Run::Unchecked, Run::Twin));
    }
    if removal() == Removal::None {
        return only(Run::Twin(twins.plain()));
    }

    let threads =
        shape.grid.iter().chain(&shape.block).fold(times, |product, &size| product.saturating_mul(size.into()));
    let repeat = Wanted { block: shape.block, repeat: true };
    let can_prove = match kernel.repeatable {
        _ if removal() == Removal::Static || shape.is_unrepeatable || kernel.appended_at.is_none() => false,
        Repeatable::No => false,
        Repeatable::Partly => !twins.is_useless(repeat),
        Repeatable::Wholly => true,
    };
    let mut would_prove = false;
    if can_prove {
        let version = twins.function.attributes_version.load(Ordering::Relaxed);
        arguments.make_key(kernel, shape.words().into_iter().chain([version << 1 | u64::from(wants_evidence)]));
        match twins.proofs.judge(&arguments.key, &twins.context, arguments.roots.len()) {
            Verdict::Proved(proved_uses) if kernel.repeatable == Repeatable::Wholly => {
                return Choice { run: Run::Original, proved_uses, would_prove };
            }
            Verdict::Proved(proved_uses) => {
                if let Some(loaded) = twins.better(repeat, threads) {
                    return Choice { run: Run::Twin(loaded), proved_uses, would_prove };
                }
            }
            Verdict::Worthwhile => would_prove = true,
            Verdict::Unknown => {}
        }
    }
    let loaded = twins.better(Wanted { repeat: false, ..repeat }, threads).unwrap_or_else(|| twins.plain());
    Choice { run: Run::Twin(loaded), proved_uses: None, would_prove }
}

impl Shape {
    /// Takes account of a launch attribute.
    pub fn apply(&mut self, attribute: u32, value: &CUlaunchAttributeValue) {
        // SAFETY: both attributes are three sizes.
        let sizes = || unsafe { value.clusterDim };
        match attribute {
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => self.cluster = sizes(),
            CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION => self.is_unrepeatable |= sizes() != [0; 3],
            _ => {}
        }
    }

    fn words(&self) -> [u64; 5] {
        let ([x, y, z], [width, height, depth], [across, down, deep]) = (self.grid, self.block, self.cluster);
        [[x, y], [z, width], [height, depth], [across, down], [deep, self.shared]].map(bytemuck::cast)
    }
}
