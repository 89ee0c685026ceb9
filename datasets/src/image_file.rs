//! One image file as RGB values of a given size.

use std::path::Path;

use gradlo_core::bytes::unreadable;
use gradlo_core::{Result, Tensor};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, RgbImage};

/// How images are brought to one size: scaled until they cover it, by a bicubic filter, and cropped
/// around their centre. It needs the feature `images`.
///
/// JPEG, PNG, WebP, GIF, BMP and PNM are read, whatever a file's name is. A photograph is turned
/// upright, grey becomes RGB, and what is transparent becomes white. An image may take 512 MiB.
#[derive(Clone, Copy, Debug)]
pub struct ImageSize {
    pub(crate) height: usize,
    pub(crate) width: usize,
    pub(crate) share: f64,
}

impl ImageSize {
    /// A size of 1 to 16,384 pixels each way.
    #[track_caller]
    pub fn new(height: usize, width: usize) -> Self {
        let is_valid = [height, width].iter().all(|side| (1..=1 << 14).contains(side));
        assert!(is_valid, "ImageSize: {height} by {width} is not from 1 to 16,384 each way");
        Self { height, width, share: 1.0 }
    }

    /// Crops more, and keeps only this share of the shorter side. It is `timm`'s `crop_pct`.
    #[must_use]
    #[track_caller]
    pub fn crop(self, share: f64) -> Self {
        assert!((0.1..=1.0).contains(&share), "ImageSize: the share {share} is not in 0.1 to 1");
        Self { share, ..self }
    }

    /// The image as f32 `[height, width, 3]`, from 0 to 1.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Tensor> {
        let mut values = vec![0.0; self.height * self.width * 3];
        self.read_into(path.as_ref(), &mut values)?;
        Ok(Tensor::from_vec(values, [self.height, self.width, 3]))
    }

    pub(crate) fn read_into(&self, path: &Path, values: &mut [f32]) -> Result<()> {
        let image = self.fit(decode(path).map_err(|error| unreadable(path, error))?);
        values
            .iter_mut()
            .zip(image.as_raw())
            .for_each(|(value, &byte)| *value = f32::from(byte) / 255.0);
        Ok(())
    }

    /// The sizes are rounded as in torchvision's `Resize` and `CenterCrop`.
    fn fit(&self, mut image: RgbImage) -> RgbImage {
        let wanted = [self.width, self.height].map(|side| side as u32);
        let covered = wanted.map(|side| (f64::from(side) / self.share).floor());
        let middle =
            |whole: u32, part: u32| (f64::from(whole - part) / 2.0).round_ties_even() as u32;
        // Of a very long image, the ends would only be enlarged to be thrown away.
        let (width, height) = image.dimensions();
        let longest = |other: u32, at: usize| {
            (8.0 * f64::from(other) * covered[at] / covered[1 - at]).ceil() as u32
        };
        let kept = [width.min(longest(height, 0)), height.min(longest(width, 1))];
        if kept != [width, height] {
            image = image::imageops::crop_imm(
                &image,
                middle(width, kept[0]),
                middle(height, kept[1]),
                kept[0],
                kept[1],
            )
            .to_image();
        }
        let own = kept.map(f64::from);
        let scaled = [0, 1]
            .map(|at| covered[at].max((covered[1 - at] * own[at] / own[1 - at]).floor()) as u32);
        if scaled != kept {
            image = DynamicImage::from(image)
                .resize_exact(scaled[0], scaled[1], FilterType::CatmullRom)
                .into_rgb8();
        }
        let [x, y] = [0, 1].map(|at| middle(scaled[at], wanted[at]));
        image::imageops::crop_imm(&image, x, y, wanted[0], wanted[1]).to_image()
    }
}

fn decode(path: &Path) -> ImageResult<RgbImage> {
    let file = std::fs::read(path)?;
    let reader = ImageReader::new(std::io::Cursor::new(&file[..])).with_guessed_format()?;
    if reader.format() == Some(ImageFormat::Jpeg) && !is_whole_jpeg(&file) {
        return Err(std::io::Error::other("it is cut short: get it anew").into());
    }
    let mut decoder = reader.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    if image.width() == 0 || image.height() == 0 {
        return Err(std::io::Error::other("it has no pixels").into());
    }
    image.apply_orientation(orientation);
    if !image.color().has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        image::Rgb(
            [red, green, blue].map(|own| ((own * alpha + 255 * (255 - alpha) + 127) / 255) as u8),
        )
    }))
}

/// The decoder paints the missing part of a JPEG grey, so this looks for the marker of its end.
/// Segments are skipped by their length, since a thumbnail in one has such a marker too.
fn is_whole_jpeg(mut rest: &[u8]) -> bool {
    loop {
        rest = match *rest {
            [0xff, 0xd9, ..] => return true,
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}
