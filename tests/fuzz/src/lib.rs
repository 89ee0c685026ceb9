//! Each parser as a function of any bytes. It may refuse them, and must not panic, hang or fill the
//! memory.
//!
//! `inputs/` has a folder for each, with the seeds of the fuzzer and all that it has found. Those
//! whose names start with `good` must be accepted, and the others refused.

use std::any::Any;
use std::path::Path;

use gradlo::datasets::{Table, map_npy, read_idx};
use gradlo::prelude::*;
use gradlo::train::{Checkpoints, Storage};

/// Returns whether it accepts the bytes.
pub type Parser = fn(&[u8]) -> bool;

/// By the names of their folders.
pub const PARSERS: [(&str, Parser); 10] = [
    ("csv", |input| in_file(input, csv)),
    ("einsum", formula),
    ("idx", |input| in_file(input, |path| read_idx(path).is_ok())),
    ("launchers", |input| seat(&String::from_utf8_lossy(input))),
    ("manifest", |input| {
        Checkpoints::with_storage_read_only(Shelf(input.into())).weights(2).is_ok()
    }),
    ("nodes", nodes),
    ("npy", |input| in_file(input, |path| eval_shape(|| map_npy(path).is_ok()))),
    ("pmi", gradlo_job::replay::pmi),
    ("safetensors", |input| Weights::from_bytes(input.into()).is_ok()),
    ("store", gradlo_job::replay::store),
];

fn in_file(input: &[u8], read: fn(&Path) -> bool) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    read(file.path())
}

fn csv(path: &Path) -> bool {
    let read = |table: Table| {
        table.labels("label", &table.distinct("label")?)?;
        table.numbers(table.except(["label"])?)
    };
    Table::read(path, ["label"]).and_then(read).is_ok()
}

/// Whether a panic is the way in which `einsum` refuses a formula.
pub fn is_refusal(panic: &(dyn Any + Send)) -> bool {
    panic.downcast_ref::<String>().is_some_and(|message| message.starts_with("einsum: "))
}

/// The operands get the shapes that the formula seems to ask for, so that most of it is reached.
fn formula(input: &[u8]) -> bool {
    let formula = String::from_utf8_lossy(input);
    let operand = |term: &str| {
        let sizes = term.chars().filter(|c| !c.is_whitespace()).map(|c| c as usize % 4);
        Tensor::placeholder(Vec::from_iter(sizes.take(24)), DType::F32)
    };
    let terms = formula.split("->").next().unwrap_or_default().split(',');
    let operands: Vec<_> = terms.map(operand).collect();
    let traced = std::panic::AssertUnwindSafe(|| eval_shape(|| einsum(&formula, &operands)));
    match std::panic::catch_unwind(traced) {
        Err(panic) if !is_refusal(&*panic) => std::panic::resume_unwind(panic),
        outcome => outcome.is_ok(),
    }
}

/// The variables of a launcher, as lines of `NAME=value`. None may name a file.
fn seat(variables: &str) -> bool {
    let variable = |name: &str| {
        let value = variables.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value.filter(|_| !name.ends_with("_PATH")).map(String::from)
    };
    let seat = gradlo_job::detect(Default::default(), &variable, false).ok().flatten();
    seat.inspect(|seat| assert!(seat.index < seat.count)).is_some()
}

fn nodes(input: &[u8]) -> bool {
    seat(&format!(
        "SLURM_JOB_ID=1\nSLURM_STEP_ID=0\nSLURM_PROCID=0\nSLURM_STEP_NUM_TASKS=2\n\
         SLURM_STEP_NODELIST={}",
        String::from_utf8_lossy(input)
    ))
}

/// A checkpoint's real tensors, under a manifest of these bytes with their right checksum.
struct Shelf(Vec<u8>);

macro_rules! stored {
    ($name:literal) => {
        include_bytes!(concat!("../../references/checkpoint-format-2/step-00000002/", $name))
    };
}

impl Storage for Shelf {
    fn get(&self, name: &str) -> gradlo::Result<Option<Vec<u8>>> {
        let head = format!(r#"{{"crc32c":{},"checkpoint":"#, crc32c::crc32c(&self.0));
        Ok(match name.trim_start_matches("step-00000002/") {
            "manifest.json" => Some([head.as_bytes(), &self.0, b"}"].concat()),
            "state-0.safetensors" => Some(stored!("state-0.safetensors").into()),
            "state-1.safetensors" => Some(stored!("state-1.safetensors").into()),
            _ => None,
        })
    }

    fn list(&self) -> gradlo::Result<Vec<String>> {
        unreachable!("the step is named")
    }

    fn put(&self, _: &str, _: &[u8]) -> gradlo::Result<()> {
        unreachable!("it is only read")
    }

    fn delete(&self, _: &str) -> gradlo::Result<()> {
        unreachable!("it is only read")
    }

    fn lock(&mut self) -> gradlo::Result<()> {
        unreachable!("it is only read")
    }
}

impl std::fmt::Display for Shelf {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("the shelf")
    }
}

#[test]
fn the_seeds_and_the_findings_are_accepted_or_refused() {
    for (name, parser) in PARSERS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name);
        let mut accepted = 0;
        for file in folder.read_dir().unwrap().map(Result::unwrap) {
            let is_good = file.file_name().to_str().unwrap().starts_with("good");
            assert_eq!(parser(&std::fs::read(file.path()).unwrap()), is_good, "{file:?}");
            accepted += usize::from(is_good);
        }
        assert!(accepted > 0, "{name} has no good seed");
    }
}
