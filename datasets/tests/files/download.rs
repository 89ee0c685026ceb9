//! Downloads from a server on this machine.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gradlo::datasets::{Cifar10, FashionMnist};
use gradlo::prelude::*;

use crate::{assert_error, folder, gzip};

#[path = "../../../tests/support/server.rs"]
mod server;

fn mnist(path: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../examples/mnist/data{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn only_what_is_missing_is_downloaded_and_all_is_checked() {
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    let address = server::serve(move |path, _| {
        count.fetch_add(1, Ordering::Relaxed);
        ("200 OK".into(), mnist(path))
    });
    let folder = folder(&[("train-images-idx3-ubyte.gz", &mnist("/train-images-idx3-ubyte.gz"))]);
    (0..2).for_each(|_| Mnist::download_from(&address, &folder).unwrap());
    assert_eq!(
        Mnist::test(&folder).unwrap().batch(&[0, 1]).unwrap().labels.to_vec::<i32>().unwrap(),
        [7, 2]
    );
    assert_error(
        FashionMnist::download_from(&address, &folder),
        &["train-images-idx3-ubyte.gz", "another dataset"],
    );
    assert_eq!(requests.load(Ordering::Relaxed), 3);
}

#[test]
fn a_wrong_download_leaves_no_file() {
    let folder = folder(&[]);
    for (status, body, cause) in [
        ("200 OK", gzip(b"something else"), "SHA-256"),
        ("200 OK", b"<html>Log in to use this network</html>".to_vec(), "gzip"),
        ("200 OK", mnist("/train-images-idx3-ubyte.gz")[..1000].to_vec(), "train-images"),
        ("404 Not Found", Vec::new(), "404"),
    ] {
        let address = server::serve(move |_, _| (status.into(), body.clone()));
        assert_error(Mnist::download_from(&address, &folder), &[&address, cause]);
        assert_error(Cifar10::download_from(&address, &folder), &["cifar-10-binary.tar.gz"]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
