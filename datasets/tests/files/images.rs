//! Image files, folders of them, and CIFAR-10.

use gradlo::datasets::{Cifar10, ImageFolder, ImageSize, read_npy};
use gradlo::prelude::*;

use crate::{assert_error, folder, sample};

fn read(bytes: &[u8], size: ImageSize) -> gradlo::Result<Vec<f32>> {
    size.read(folder(&[("picture.jpg", bytes)]).path().join("picture.jpg"))?.to_vec()
}

#[track_caller]
fn assert_near(found: &[f32], expected: &[f32], levels: f32, what: &str) {
    assert_eq!(found.len(), expected.len());
    assert!(
        found.iter().zip(expected).all(|(a, b)| (a - b).abs() * 255.0 <= levels),
        "{what}: {found:?}"
    );
}

#[test]
fn images_of_any_kind_become_upright_rgb() {
    let (red, blue, grey) = ([1.0, 0.0, 0.0], [0.0, 0.0, 1.0], [0.2; 3]);
    for (name, left, right) in [
        ("palette.gif", red, blue),
        ("plain.webp", red, blue),
        ("plain.bmp", red, blue),
        ("turned.jpg", red, blue),
        ("cmyk.jpg", red, blue),
        ("transparent.png", red, [1.0; 3]),
        ("grey.jpg", grey, [1.0; 3]),
        ("grey16.png", grey, [1.0; 3]),
    ] {
        let pixels = read(&sample(name), ImageSize::new(8, 16)).unwrap();
        assert_near(&[&pixels[..3], &pixels[45..48]].concat(), &[left, right].concat(), 4.0, name);
    }
}

#[test]
fn scaling_and_cropping_are_those_of_torchvision() {
    let expected = read_npy(folder(&[("x", &sample("scaled.npy"))]).path().join("x")).unwrap();
    let found = read(&sample("noise.png"), ImageSize::new(12, 12).crop(0.875)).unwrap();
    assert_near(&found, &expected.to_vec::<f32>().unwrap(), 1.01, "scaled");
    let sizes =
        (1..30).flat_map(|height| [1, 7, 26, 50].map(|width| ImageSize::new(height, width)));
    sizes.for_each(|size| {
        _ = [size, size.crop(0.93)].map(|size| read(&sample("noise.png"), size).unwrap())
    });
}

#[test]
fn an_image_that_is_cut_or_claims_too_much_is_named() {
    let size = ImageSize::new(4, 4);
    for name in ["turned.jpg", "noise.png", "plain.bmp", "plain.webp", "palette.gif"] {
        let whole = sample(name);
        let pixels = read(&whole, size).unwrap();
        for len in (0..whole.len()).rev().step_by(5) {
            // The last bytes of some formats hold no pixels.
            match read(&whole[..len], size) {
                Ok(found) => assert_eq!(found, pixels, "{name} cut at {len}"),
                error => assert_error(error, &["picture.jpg"]),
            }
        }
    }
    let mut huge = sample("plain.bmp");
    huge[18..26].copy_from_slice([60_000u32; 2].map(u32::to_le_bytes).as_flattened());
    assert_error(read(&huge, size), &["picture.jpg", "limit"]);
}

#[test]
fn a_folder_has_its_classes_and_passes_over_stray_files() {
    let (png, jpeg, size) = (sample("transparent.png"), sample("grey.jpg"), ImageSize::new(2, 4));
    let train = folder(&[
        ("dog/A.JPG", &jpeg),
        ("dog/more/b.Png", &png),
        ("cat/misnamed.jpeg", &png),
        ("cat/._misnamed.jpeg", b"resource fork"),
        ("cat/Thumbs.db", b""),
        ("cover.png", &png),
        (".ipynb_checkpoints/c.png", &png),
        ("__MACOSX/cat/d.png", b""),
        ("annotations/labels.txt", b""),
    ]);
    let images = ImageFolder::open(&train, size).unwrap();
    let batch = images.batch(&[0, 1, 2]).unwrap();
    assert_eq!((images.len(), images.classes()), (3, &["cat", "dog"].map(String::from)[..]));
    assert_eq!(batch.labels.to_vec::<i32>().unwrap(), [0, 1, 1]);
    assert_eq!(
        batch.images.to_vec::<f32>().unwrap(),
        [&png, &jpeg, &png].map(|file| read(file, size).unwrap()).concat()
    );

    let test = folder(&[("dog/1.png", &png), ("dog/2.png", b"")]);
    let dogs = ImageFolder::open(&test, size).unwrap().with_classes(images.classes()).unwrap();
    assert_eq!(dogs.batch(&[0]).unwrap().labels.to_vec::<i32>().unwrap(), [1]);
    assert_error(dogs.batch(&[0, 1]), &["2.png"]);
    assert_error(
        ImageFolder::open(test.path().join("dog"), size),
        &["a folder of images for each class"],
    );
    assert_error(ImageFolder::open(folder(&[("cat/1.HEIC", b"")]), size), &["1.HEIC", "convert"]);
    std::os::unix::fs::symlink(test.path(), test.path().join("dog/loop")).unwrap();
    assert_error(ImageFolder::open(&test, size), &["loop"]);
}

#[test]
fn cifar_has_its_channels_last() {
    let mut file = vec![0; 10_000 * 3073];
    // The last image is a ship, whose second row starts with the colour (51, 102, 255).
    for (at, value) in [(0, 8), (1 + 32, 51), (1 + 1024 + 32, 102), (1 + 2048 + 32, 255)] {
        file[9999 * 3073 + at] = value;
    }
    let folder = folder(&[
        ("cifar-10-batches-bin/test_batch.bin", &file),
        ("data_batch_1.bin", &file[3073..]),
    ]);
    let batch = Cifar10::test(&folder).unwrap().batch(&[9999]).unwrap();
    assert_eq!(Cifar10::CLASSES[batch.labels.item::<i32>().unwrap() as usize], "ship");
    assert_eq!(batch.images.slice((0, 1, 0)).to_vec::<f32>().unwrap(), [0.2, 0.4, 1.0]);
    assert_error(Cifar10::train(&folder), &["data_batch_1.bin", "30726927 bytes"]);
    assert_error(Cifar10::train(folder.path().join("cifar-10-batches-bin")), &["binary version"]);
}

#[test]
fn a_written_image_reads_back_and_a_wrong_one_is_refused() -> gradlo::Result<()> {
    use gradlo::datasets::write_image;
    let folder = tempfile::tempdir()?;
    let (path, image) =
        (folder.path().join("a.PNG"), Tensor::new([[[-1.0f32, 0.2, 7.0], [0.4, 0.6, 1.0]]]));
    write_image(&path, &image)?;
    assert_error(write_image(&path, &image.log()), &["NaN"]);
    assert_error(write_image(&path, &image.swapaxes(1, 2)), &["f32[1, 3, 2]"]);
    assert_error(write_image(folder.path().join("a.txt"), &image), &["a.txt", "format"]);
    assert_eq!(ImageSize::new(1, 2).read(&path)?.to_vec::<f32>()?, [0.0, 0.2, 1.0, 0.4, 0.6, 1.0]);
    write_image(&path, &Tensor::new([[0.2f32]]))?;
    assert_eq!(ImageSize::new(1, 1).read(&path)?.to_vec::<f32>()?, [0.2; 3]);
    Ok(())
}
