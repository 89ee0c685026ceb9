//! The calls that processes make together, in order. Each process hashes its own into a chain, and
//! process 0 compares the chains, so that a step needs no round trip to be checked.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// No process gets further ahead than this of one that it waits for.
const RECENT: usize = 8;
const REMEMBERED: usize = 1 << 12;

/// Which processes make a call, as a hash, and how many they have made before it.
pub(crate) type Position = (u64, u64);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry<Label = String> {
    pub position: Position,
    pub chain: u64,
    pub label: Label,
}

#[derive(Default)]
pub(crate) struct Ledger {
    /// The length and the hash of each set of processes' chain.
    chains: HashMap<u64, (u64, u64)>,
    recent: VecDeque<Entry<Arc<str>>>,
}

/// The processes of a job run one version of gradlo, and this hasher has fixed keys.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Ledger {
    pub fn enter(&mut self, members: &[usize], call: u64, label: Arc<str>) -> (Position, u64) {
        let group = hash(members);
        let (len, chain) = self.chains.entry(group).or_default();
        (*len, *chain) = (*len + 1, hash((*chain, call)));
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(Entry { position: (group, *len), chain: *chain, label });
        ((group, *len), *chain)
    }

    pub fn recent(&self) -> Vec<Entry> {
        let owned = |entry: &Entry<Arc<str>>| Entry {
            position: entry.position,
            chain: entry.chain,
            label: entry.label.to_string(),
        };
        self.recent.iter().map(owned).collect()
    }
}

/// What process 0 has heard of the ledgers.
#[derive(Default)]
pub(crate) struct Audit(HashMap<Position, (usize, Entry)>);

impl Audit {
    pub fn check(&mut self, process: usize, mut recent: Vec<Entry>) -> crate::Result<()> {
        if self.0.len() > REMEMBERED {
            self.0.clear();
        }
        recent.truncate(RECENT);
        for entry in recent {
            let (other, theirs) = self.0.entry(entry.position).or_insert((process, entry.clone()));
            if theirs.chain != entry.chain {
                return Err(out_of_step([(*other, &theirs.label), (process, &entry.label)]));
            }
        }
        Ok(())
    }
}

pub(crate) fn out_of_step(mut pair: [(usize, &str); 2]) -> String {
    pair.sort_unstable();
    let [(first, one), (second, other)] = pair;
    let what = match one == other {
        true => format!(
            "processes {first} and {second} differ in their calls, shapes or values, at {one} or \
             before it"
        ),
        false => format!("process {second} has come to {other}, where process {first} is at {one}"),
    };
    format!("{what}. All processes must make the same calls, in the same order")
}
