//! Which examples the loader yields, and when it reads them.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use gradlo::prelude::*;

gradlo::test_devices!(8);

/// Each example is its own index.
struct Indices(usize);

impl Dataset for Indices {
    type Batch = Tensor;

    fn len(&self) -> usize {
        self.0
    }

    fn batch(&self, indices: &[usize]) -> gradlo::Result<Tensor> {
        assert!(!indices.contains(&99_999), "a bad example");
        Ok(Tensor::from_vec(indices.iter().map(|&index| index as i32).collect(), [indices.len()]))
    }
}

fn mesh(devices: usize) -> Mesh {
    Mesh::new(&gradlo::devices().unwrap(), &[("data", devices)]).unwrap()
}

fn batches(loader: &Loader<Indices>, epoch: usize) -> Vec<Vec<i32>> {
    loader.epoch(epoch).map(|batch| batch.unwrap().to_vec().unwrap()).collect()
}

#[test]
fn in_order_the_last_batch_is_short() {
    assert_eq!(batches(&Loader::new(Indices(5), 2), 0), [vec![0, 1], vec![2, 3], vec![4]]);
    assert_eq!(Loader::new(Indices(0), 2).epoch(0).len(), 0);
}

#[test]
fn a_shuffle_depends_on_seed_and_epoch_alone() {
    let loader = |size, seed| Loader::new(Indices(96), size).shuffle(seed);
    let mut order = batches(&loader(96, 1), 0).concat();
    assert_eq!(batches(&loader(16, 1).on(&mesh(8)), 0).concat(), order);
    assert_eq!(batches(&loader(40, 1), 0).concat(), order[..80]);
    assert_ne!(batches(&loader(96, 1), 1).concat(), order);
    assert_ne!(batches(&loader(96, 1), 1), batches(&loader(96, 2), 0));
    order.sort_unstable();
    assert_eq!(order, Vec::from_iter(0..96));
}

#[test]
fn all_orders_are_equally_likely() {
    let (loader, mut counts) =
        (Loader::new(Indices(3), 3).shuffle(0), std::collections::HashMap::new());
    (0..3000).for_each(|epoch| *counts.entry(batches(&loader, epoch)).or_insert(0) += 1);
    assert!(
        counts.len() == 6 && counts.values().all(|count| (430..570).contains(count)),
        "{counts:?}"
    );
}

#[test]
fn padding_counts_each_example_once() {
    for (len, size, devices) in
        [(10_000, 20_000, 8), (10_000, 3_000, 8), (10_000, 999, 7), (3, 8, 8), (16, 8, 1)]
    {
        let (mut seen, mut shapes) = (Vec::new(), Vec::new());
        for batch in Loader::new(Indices(len), size).padded().on(&mesh(devices)).epoch(0) {
            let (indices, mask) = batch.unwrap();
            shapes.push(indices.size());
            let pairs =
                indices.to_vec::<i32>().unwrap().into_iter().zip(mask.to_vec::<bool>().unwrap());
            seen.extend(pairs.filter(|(_, is_real)| *is_real).map(|(index, _)| index as usize));
        }
        assert_eq!(seen, Vec::from_iter(0..len));
        assert!(
            shapes.iter().all(|&rows| rows == shapes[0] && rows < size.min(len) + devices),
            "{shapes:?}"
        );
    }
}

#[test]
fn sizes_that_cannot_work_are_errors() {
    let error = |loader: Loader<Indices>| loader.epoch(0).next().unwrap().unwrap_err().to_string();
    assert!(
        error(Loader::new(Indices(100), 20).on(&mesh(8)))
            .contains("a batch of 20 does not divide among 8 devices")
    );
    assert!(error(Loader::new(Indices(100), 101).shuffle(0)).contains("101 is more than the 100"));
    assert!(error(Loader::new(Indices(100), 0)).contains("0 examples"));
}

#[test]
#[should_panic(expected = "a bad example")]
fn a_panic_in_the_dataset_does_not_end_the_epoch_quietly() {
    Loader::new(Indices(100_000), 50_000).epoch(0).for_each(drop);
}

#[test]
fn the_next_batch_is_read_before_it_is_asked_for() {
    struct Watched(Sender<usize>);
    impl Dataset for Watched {
        type Batch = ();
        fn len(&self) -> usize {
            100
        }
        fn batch(&self, indices: &[usize]) -> gradlo::Result<()> {
            self.0.send(indices[0]).unwrap();
            Ok(())
        }
    }
    let (sender, reads) = channel();
    let mut epoch = Loader::new(Watched(sender), 1).epoch(0);
    epoch.next();
    assert_eq!([(); 2].map(|()| reads.recv_timeout(Duration::from_secs(60)).unwrap()), [0, 1]);
    drop(epoch);
    assert_eq!(reads.iter().count(), 0, "it went on reading");
}

#[test]
fn a_batch_with_other_rows_than_were_asked_for_is_an_error() {
    struct Lossy;
    impl Dataset for Lossy {
        type Batch = (Tensor,);
        fn len(&self) -> usize {
            4
        }
        fn batch(&self, indices: &[usize]) -> gradlo::Result<(Tensor,)> {
            Ok((Tensor::zeros([indices.len() - 1]),))
        }
    }
    let error = Loader::new(Lossy, 4).epoch(0).next().unwrap().unwrap_err();
    assert_eq!(error.to_string(), "the dataset gave `0` the shape [3] for 4 examples");
}
