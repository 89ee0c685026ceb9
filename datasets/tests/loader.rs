//! Which examples the loader yields, and when it reads them.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use gradlo::datasets::{Augment, Examples, Rows, Sequence};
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
    Mesh::new(&gradlo::devices().unwrap()[..devices], &[("data", devices)]).unwrap()
}

fn batches(loader: &Loader<Tensor>, epoch: usize) -> Vec<Vec<i32>> {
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
    let error = |loader: Loader<Tensor>| loader.epoch(0).next().unwrap().unwrap_err().to_string();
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

#[test]
fn steps_run_through_the_epochs_from_anywhere() {
    let loader = Loader::new(Indices(11), 3).shuffle(5);
    let all = [0, 1, 2, 3].map(|epoch| batches(&loader, epoch)).concat();
    let place = loader.place(4);
    let resumed =
        loader.resume(&place, 11).unwrap().map(|batch| batch.unwrap().to_vec::<i32>().unwrap());
    assert_eq!(resumed.collect::<Vec<_>>(), all[4..11]);
    let error =
        Loader::new(Indices(11), 2).shuffle(5).resume(&place, 11).err().unwrap().to_string();
    assert!(
        error.contains("began with batches of 3") && error.contains("with batches of 2"),
        "{error}"
    );
    assert!(Loader::new(Indices(0), 2).steps(0..1).next().unwrap().is_err());
    assert!(Loader::new(Indices(1), 2).shuffle(0).steps(0..1).next().unwrap().is_err());
}

/// A resumed run must see the order that it began with, after any upgrade.
#[test]
fn the_order_never_changes_and_needs_no_memory() {
    assert_eq!(
        batches(&Loader::new(Indices(10), 10).shuffle(0), 0),
        [[6, 5, 8, 7, 9, 0, 2, 4, 3, 1]]
    );
    let huge = Examples::new(1 << 60, |index| Ok(Tensor::new(index as u64)));
    let far = Loader::new(huge, 2).shuffle(1).steps(1 << 50..usize::MAX).next().unwrap().unwrap();
    assert!(far.to_vec::<u64>().unwrap().iter().all(|index| (1 << 40..1 << 60).contains(index)));
}

#[test]
fn the_draws_of_an_example_depend_on_no_thread_device_or_batch() {
    let noise = |size, devices, epoch| {
        let loader =
            Loader::new(Indices(48), size).shuffle(2).on(&mesh(devices)).map(|_, draws| {
                Ok(Tensor::from_vec(
                    draws.iter_mut().map(|draws| draws.below(1 << 30) as i32).collect(),
                    [draws.len()],
                ))
            });
        batches(&loader, epoch).concat()
    };
    assert_eq!(noise(8, 8, 0), noise(48, 1, 0));
    assert!(noise(8, 8, 1).iter().all(|value| !noise(48, 1, 0).contains(value)));
}

#[test]
fn augmenting_gives_each_flip_and_shift_of_an_image() {
    let image = Tensor::arange(12).reshape([2, 3, 2]).cast(DType::F32) + 1;
    let bits =
        |x: &Tensor| x.to_vec::<f32>().unwrap().into_iter().map(f32::to_bits).collect::<Vec<_>>();
    let padded = image.pad([(1, 1), (1, 1), (0, 0)], 0);
    let crops = (0..9).map(|at| {
        padded.dynamic_slice(&(at / 3).into(), 2, 0).dynamic_slice(&(at % 3).into(), 3, 1)
    });
    let expected: std::collections::BTreeSet<_> =
        crops.flat_map(|crop| [bits(&crop), bits(&crop.flip(1))]).collect();
    let rows = Rows::new(Batch {
        images: image.broadcast_to([500, 2, 3, 2]),
        labels: Tensor::arange(500),
    })
    .unwrap();
    let batch = Loader::new(rows, 500)
        .augment(Augment::default().flip().shift(1))
        .epoch(0)
        .next()
        .unwrap()
        .unwrap();
    assert_eq!(
        bits(&batch.images).chunks(12).map(Vec::from).collect::<std::collections::BTreeSet<_>>(),
        expected
    );
}

#[test]
fn sequences_are_padded_to_their_buckets() {
    let pairs = Examples::new(40, |index| {
        Ok([index, 2].map(|len| Sequence::new(Tensor::full([len, 2], index as i32))))
    });
    let mut all = Loader::new(pairs.buckets([32, 4, 8]), 8).on(&mesh(8)).epoch(0);
    for (first, bucket) in [(0, 8), (8, 32), (16, 32), (24, 32)] {
        let [long, short] = all.next().unwrap().unwrap();
        assert_eq!((long.values.shape(), short.mask.shape()), (&[8, bucket, 2][..], &[8, 4][..]));
        let cells = (first..first + 8)
            .flat_map(|index| (0..bucket).map(move |at| (index as i32, at < index)));
        assert_eq!(
            long.mask.to_vec::<bool>().unwrap(),
            cells.clone().map(|cell| cell.1).collect::<Vec<_>>()
        );
        let values: Vec<_> =
            cells.flat_map(|(index, is_real)| [index * i32::from(is_real); 2]).collect();
        assert_eq!(long.values.to_vec::<i32>().unwrap(), values);
    }
    assert!(all.next().unwrap().unwrap_err().to_string().contains("`0` of example 33 is 33 long"));
}

#[test]
fn examples_that_cannot_be_stacked_are_named() {
    let shapes = Examples::new(3, |index| Ok((Tensor::ones([index]),)))
        .batch(&[1, 2])
        .unwrap_err()
        .to_string();
    assert!(shapes.contains("examples 1 and 2") && shapes.contains("f32[1]"), "{shapes}");
    // A plain number would otherwise be that of the first example.
    let numbers = Examples::new(3, |index| Ok((Tensor::ones([1]), index)))
        .batch(&[1, 2])
        .unwrap_err()
        .to_string();
    assert!(numbers.contains("was 1 and has become 2"), "{numbers}");
    assert!(Rows::new((Tensor::ones([2]), Tensor::ones([3]))).is_err());
}
