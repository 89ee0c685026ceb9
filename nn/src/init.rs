//! Initial values of weights.

use gradlo_core::{DType, Param, Rng, Select, Tensor, Tree, Triangle, one_program};

/// How to draw a weight of `[…, inputs, outputs]`. The leading axes are a window, and multiply both
/// of the fans. The normal distributions are not truncated, as in PyTorch.
///
/// ```
/// # use gradlo::{nn::Init, prelude::*};
/// let rng = &mut Rng::new(0);
/// let mut layer = Linear::new(rng, 400, 100);
/// Init::Normal(0.02).apply(&mut layer, rng, Select::matrices());
/// assert!((layer.weight.std().item::<f32>()? - 0.02).abs() < 1e-3);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f64),
    /// Normal, with this standard deviation.
    Normal(f64),
    /// As `Normal`, without the values beyond two standard deviations.
    TruncatedNormal(f64),
    /// Uniform between minus this and this.
    Uniform(f64),
    /// Normal, with the variance 1 / fan-in. Layers start with it.
    LecunNormal,
    /// Uniform, with the variance 1 / fan-in.
    LecunUniform,
    /// Normal, with the variance 2 / (fan-in + fan-out). Also named after Xavier.
    GlorotNormal,
    /// Uniform, with the variance 2 / (fan-in + fan-out).
    GlorotUniform,
    /// Normal, with the variance 2 / fan-in. Also named after Kaiming.
    HeNormal,
    /// Uniform, with the variance 2 / fan-in.
    HeUniform,
    /// A fan-in by outputs matrix whose rows or columns, whichever are fewer, are orthonormal. It
    /// is computed in f64.
    Orthogonal,
}

impl Init {
    /// An f32 tensor of `shape`.
    #[track_caller]
    pub fn draw(self, rng: &mut Rng, shape: impl AsRef<[usize]>) -> Tensor {
        let shape = shape.as_ref();
        let variance = match self {
            Self::Constant(value) => return Tensor::full(shape, value as f32),
            Self::Normal(std) => return one_program!(rng.normal(shape) * std),
            Self::TruncatedNormal(std) => {
                return one_program!(rng.truncated_normal(shape, -2.0..2.0) * std);
            }
            Self::Uniform(limit) => return one_program!((rng.uniform(shape) * 2 - 1) * limit),
            Self::Orthogonal => {
                let (rows, columns) = (self.fans(shape).0, shape[shape.len() - 1]);
                return one_program!(orthogonal(rng, rows, columns).reshape(shape));
            }
            Self::LecunNormal | Self::LecunUniform => 1.0 / self.fans(shape).0 as f64,
            Self::HeNormal | Self::HeUniform => 2.0 / self.fans(shape).0 as f64,
            Self::GlorotNormal | Self::GlorotUniform => {
                let (fan_in, fan_out) = self.fans(shape);
                2.0 / (fan_in + fan_out) as f64
            }
        };
        match self {
            Self::LecunUniform | Self::GlorotUniform | Self::HeUniform => {
                Self::Uniform((3.0 * variance).sqrt()).draw(rng, shape)
            }
            _ => Self::Normal(variance.sqrt()).draw(rng, shape),
        }
    }

    /// Draws the chosen parameters of a model anew.
    #[track_caller]
    pub fn apply(self, model: &mut impl Tree, rng: &mut Rng, which: impl Into<Select>) {
        let params = model.named_params();
        let chosen = which.into().among("Init::apply", params.iter().map(|(p, x)| (&p[..], *x)));
        let mut values = Vec::new();
        for ((_, param), is_chosen) in params.into_iter().zip(chosen) {
            values.push(match is_chosen {
                true => self.draw(rng, param.shape()).cast(param.dtype()),
                false => param.clone(),
            });
        }
        let mut values = values.into_iter();
        model.update_parts(|_, param: &mut Param| param.set(values.next().expect("one for each")));
    }

    #[track_caller]
    fn fans(self, shape: &[usize]) -> (usize, usize) {
        let [window @ .., inputs, outputs] = shape else {
            panic!(
                "Init::{self:?}: the shape {shape:?} has no inputs and outputs. Choose only the \
                 weights, with Select::matrices()"
            );
        };
        let window: usize = window.iter().product();
        (window * inputs, window * outputs)
    }
}

#[track_caller]
fn orthogonal(rng: &mut Rng, rows: usize, columns: usize) -> Tensor {
    let mut x = rng.normal([rows.min(columns), rows.max(columns)]).cast(DType::F64);
    // The Q of a QR factorization. The second round mends what the first loses to rounding.
    for _ in 0..2 {
        x = x.matmul(&x.matrix_transpose()).cholesky().solve_triangular(&x, Triangle::Lower);
    }
    if rows > columns { x.matrix_transpose() } else { x }.cast(DType::F32)
}
