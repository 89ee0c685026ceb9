//! Reads one image file as RGB values of a given size, or writes one.

use std::path::Path;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x4;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use gradlo_core::bytes::{replace_file, unreadable, unwritable};
use gradlo_core::functional::type_of;
use gradlo_core::{DType, Result, Tensor};
use image::{
    ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, RgbaImage,
};

/// How images are brought to one size: scaled until they cover it, by a bicubic filter, and cropped
/// around their centre. It needs the feature `images`.
///
/// JPEG, PNG, WebP, GIF, BMP and PNM are read, whatever a file's name is. A photograph is turned
/// upright, grey becomes RGB, and what is transparent becomes white. An image may take 512 MiB.
#[derive(Clone, Copy, Debug)]
pub struct ImageSize {
    pub(crate) height: usize,
    pub(crate) width: usize,
    share: f64,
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
        let image = decode(path).map_err(|error| unreadable(path, error))?;
        let source = TypedImageRef::<U8x4>::from_buffer(image.width(), image.height(), &image);
        let mut target = TypedImage::<U8x4>::new(self.width as u32, self.height as u32);
        let [(left, width), (top, height)] =
            self.kept([image.width(), image.height()].map(f64::from));
        let options = ResizeOptions::new()
            .use_alpha(false)
            .resize_alg(ResizeAlg::Convolution(FilterType::CatmullRom));
        Resizer::new()
            .resize_typed(
                &source.expect("it is RGBA"),
                &mut target,
                &options.crop(left, top, width, height),
            )
            .map_err(|error| unreadable(path, error))?;
        for (values, pixel) in values.chunks_exact_mut(3).zip(target.pixels()) {
            values.copy_from_slice(&pixel.0.map(|byte| f32::from(byte) / 255.0)[..3]);
        }
        Ok(())
    }

    /// The start and the length of what is kept of an image's width, and of its height. They are
    /// rounded as in torchvision's `Resize` and `CenterCrop`.
    fn kept(&self, own: [f64; 2]) -> [(f64, f64); 2] {
        let wanted = [self.width, self.height].map(|side| side as f64);
        let covered = wanted.map(|side| (side / self.share).floor());
        [0, 1].map(|at| {
            let scaled = covered[at].max((covered[1 - at] * own[at] / own[1 - at]).floor());
            let start = ((scaled - wanted[at]) / 2.0).round_ties_even() * own[at] / scaled;
            // Rounding must not carry its end past the edge.
            (start, (wanted[at] * own[at] / scaled).min(own[at] - start * (1.0 + 1e-12)))
        })
    }
}

/// Writes floats from 0 to 1, of `[height, width]` or with 1 or 3 channels, in the format that the
/// path's extension names. Values beyond that range are clipped. It needs the feature `images`.
pub fn write_image(path: impl AsRef<Path>, image: &Tensor) -> Result<()> {
    let (path, sides) = (path.as_ref(), 1..=u32::MAX as usize);
    let (height, width, colour) = match *image.shape() {
        [height, width] | [height, width, 1] => (height, width, ColorType::L8),
        [height, width, 3] => (height, width, ColorType::Rgb8),
        _ => (0, 0, ColorType::L8),
    };
    if !(image.dtype().is_float() && sides.contains(&height) && sides.contains(&width)) {
        let found = type_of(image);
        return crate::usage(format!(
            "write_image: {found} is not floats of [height, width], with 1 or 3 channels or none"
        ));
    }
    let values = image.cast(DType::F32).to_vec::<f32>()?;
    if values.iter().any(|value| value.is_nan()) {
        return crate::usage("write_image: the image holds NaN");
    }
    let bytes = Vec::from_iter(values.iter().map(|value| (value * 255.0).round() as u8));
    let mut encoded = std::io::Cursor::new(Vec::new());
    let encode = |format| {
        image::write_buffer_with_format(
            &mut encoded,
            &bytes,
            width as u32,
            height as u32,
            colour,
            format,
        )
    };
    ImageFormat::from_path(path).and_then(encode).map_err(|error| unwritable(path, error))?;
    replace_file(path, |file| file.write_all(encoded.get_ref()))
}

/// The image on white. Its fourth channel is left over, since the filter is fastest with four.
fn decode(path: &Path) -> ImageResult<RgbaImage> {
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
    let mut image = image.into_rgba8();
    for image::Rgba([colours @ .., alpha]) in image.pixels_mut().filter(|pixel| pixel[3] < 255) {
        let alpha = u32::from(*alpha);
        *colours =
            colours.map(|own| ((u32::from(own) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    Ok(image)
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
