//! Each collective of a group of devices, as work in this process and one call of MPI.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::library::{Communicator, Library, Number};
use super::rendezvous::Rendezvous;
use crate::Result;

/// What a group does. Where a buffer has a part for each device, those lie one after another.
#[derive(Clone, Copy)]
pub enum Collective<'a> {
    /// Each gets the sum.
    Sum(Summand),
    /// Each gets its own part of the sum.
    SumScatter(Summand),
    /// Each gets all inputs, as its parts.
    Gather,
    /// Each gets its own part of every input.
    AllToAll,
    /// For each `[from, to]`, one gets the other's input. The rest get zeros.
    Permute(&'a [[u32; 2]]),
}

/// The type of a sum's elements. Integers wrap, so their sign does not matter.
#[derive(Clone, Copy, Hash)]
#[allow(missing_docs)]
pub enum Summand {
    F32,
    F64,
    Int32,
    Int64,
}

pub struct Group {
    pub rendezvous: Rendezvous,
    /// It is `None` if all devices are in this process.
    communicator: Option<Communicator>,
    /// For each position, its process's rank in the communicator, and its slot in that process.
    places: Vec<(usize, usize)>,
    /// The positions of each rank.
    positions: Vec<Vec<usize>>,
    rank: usize,
}

/// Some bytes on their way: the position and the offset that they come from, and that they go to.
type Move = [(usize, usize); 2];

impl Group {
    /// `owners` has the process of each position.
    pub fn new(library: &'static Library, owners: &[usize], own: usize) -> Result<Self> {
        let mut processes = owners.to_vec();
        processes.sort_unstable();
        processes.dedup();
        let rank_of = |process| processes.partition_point(|&other| other < process);
        let (mut positions, mut places) = (vec![Vec::new(); processes.len()], Vec::new());
        for (position, &owner) in owners.iter().enumerate() {
            places.push((rank_of(owner), positions[rank_of(owner)].len()));
            positions[rank_of(owner)].push(position);
        }
        let rank = rank_of(own);
        Ok(Self {
            rendezvous: Rendezvous::new(positions[rank].len()),
            communicator: (processes.len() > 1)
                .then(|| library.communicator(&processes))
                .transpose()?,
            places,
            positions,
            rank,
        })
    }

    /// Of devices that are all in this process.
    pub fn local(size: usize) -> Self {
        Self {
            rendezvous: Rendezvous::new(size),
            communicator: None,
            places: (0..size).map(|slot| (0, slot)).collect(),
            positions: vec![(0..size).collect()],
            rank: 0,
        }
    }

    pub fn slot(&self, position: usize) -> usize {
        self.places[position].1
    }

    pub fn perform(
        &self,
        what: Collective,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<()> {
        let size = self.places.len();
        match what {
            Collective::Sum(summand) | Collective::SumScatter(summand) => {
                let sum = match summand {
                    Summand::F32 => Self::sum::<f32>,
                    Summand::F64 => Self::sum::<f64>,
                    Summand::Int32 => Self::sum::<u32>,
                    Summand::Int64 => Self::sum::<u64>,
                };
                sum(self, matches!(what, Collective::SumScatter(_)), inputs, outputs)
            }
            Collective::Gather => self.gather(inputs, outputs),
            Collective::AllToAll => {
                let len = inputs[0].len() / size;
                let parts = |from| (0..size).map(move |to| [(from, to * len), (to, from * len)]);
                self.route((0..size).flat_map(parts), len, inputs, outputs)
            }
            Collective::Permute(pairs) => {
                outputs.iter_mut().for_each(|output| output.fill(0));
                let moves = pairs.iter().map(|pair| pair.map(|position| (position as usize, 0)));
                self.route(moves, inputs[0].len(), inputs, outputs)
            }
        }
    }

    /// How much each rank has, if each of its devices has `len`.
    fn shares(&self, len: usize) -> Vec<usize> {
        self.positions.iter().map(|own| own.len() * len).collect()
    }

    fn sum<T: Number>(
        &self,
        scatters: bool,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<()> {
        let inputs: Vec<&[T]> = inputs.iter().map(|input| cast_slice(input)).collect();
        let len = outputs[0].len() / size_of::<T>();
        if !scatters {
            let (first, rest) = outputs.split_first_mut().expect("a device is in this process");
            add_up(&inputs, 0, cast_slice_mut(first));
            self.communicator.iter().try_for_each(|all| all.sum::<T>(cast_slice_mut(first)))?;
            rest.iter_mut().for_each(|output| output.copy_from_slice(first));
            return Ok(());
        }
        let mut sums = vec![T::zeroed(); inputs[0].len()];
        let parts = sums.chunks_mut(len).zip(self.positions.iter().flatten());
        parts.for_each(|(sum, position)| add_up(&inputs, position * len, sum));
        self.communicator
            .iter()
            .try_for_each(|all| all.sum_scatter(&mut sums, &self.shares(len)))?;
        let own = outputs.iter_mut().zip(sums.chunks(len));
        own.for_each(|(output, sum)| output.copy_from_slice(cast_slice(sum)));
        Ok(())
    }

    fn gather(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let (first, rest) = outputs.split_first_mut().expect("a device is in this process");
        // The parts arrive in the order of the ranks.
        let (len, arrived) = (inputs[0].len(), self.positions.concat());
        let start: usize = self.shares(len)[..self.rank].iter().sum();
        first[start..]
            .chunks_mut(len)
            .zip(inputs)
            .for_each(|(own, input)| own.copy_from_slice(input));
        self.communicator.iter().try_for_each(|all| all.gather(first, &self.shares(len)))?;
        if !arrived.is_sorted() {
            for (part, position) in first.to_vec().chunks(len).zip(arrived) {
                first[position * len..][..len].copy_from_slice(part);
            }
        }
        rest.iter_mut().for_each(|output| output.copy_from_slice(first));
        Ok(())
    }

    /// All processes list the same moves in the same order, so the bytes need no labels.
    fn route(
        &self,
        moves: impl Iterator<Item = Move>,
        len: usize,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<()> {
        let (mut sent, mut awaited) = (vec![Vec::new(); self.positions.len()], Vec::new());
        for [(from, source), (to, target)] in moves {
            let ((sender, from), (receiver, to)) = (self.places[from], self.places[to]);
            match (sender == self.rank, receiver == self.rank) {
                (true, true) => {
                    outputs[to][target..][..len].copy_from_slice(&inputs[from][source..][..len]);
                }
                (true, false) => sent[receiver].push(&inputs[from][source..][..len]),
                (false, true) => awaited.push((sender, to, target)),
                (false, false) => {}
            }
        }
        let Some(communicator) = &self.communicator else { return Ok(()) };
        awaited.sort_by_key(|&(sender, ..)| sender);
        let mut expected = vec![0; sent.len()];
        awaited.iter().for_each(|&(sender, ..)| expected[sender] += len);
        let lens: Vec<_> = sent.iter().map(|parts| parts.len() * len).collect();
        let received =
            communicator.exchange(&sent.concat().concat(), [&lens, &expected], inputs[0].len())?;
        for (part, (_, to, target)) in received.chunks(len).zip(awaited) {
            outputs[to][target..][..len].copy_from_slice(part);
        }
        Ok(())
    }
}

/// The sum of the inputs from `start` on, in their order, a block of the cache at a time.
fn add_up<T: Number + Pod>(inputs: &[&[T]], start: usize, sum: &mut [T]) {
    const BLOCK: usize = 1 << 11;
    for (block, sum) in sum.chunks_mut(BLOCK).enumerate() {
        let range = start + block * BLOCK..start + block * BLOCK + sum.len();
        sum.copy_from_slice(&inputs[0][range.clone()]);
        for input in &inputs[1..] {
            sum.iter_mut().zip(&input[range.clone()]).for_each(|(sum, &x)| *sum = sum.plus(x));
        }
    }
}
