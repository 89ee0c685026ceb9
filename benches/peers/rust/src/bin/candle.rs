//! The workloads in candle. Its SGD has no momentum, so the update is written out.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Conv2dConfig, VarBuilder, VarMap};
use rust_peers::{Args, Parser};

fn main() -> Result<()> {
    let (args, device, variables) = (Args::parse(), &Device::Cpu, VarMap::new());
    let builder = VarBuilder::from_varmap(&variables, DType::F32, device);
    let ([convs, layers], config) =
        (args.layers(), Conv2dConfig { padding: 1, ..Default::default() });
    let conv = |(at, (m, n))| candle_nn::conv2d(m, n, 3, config, builder.pp(format!("conv{at}")));
    let layer = |(at, (m, n))| candle_nn::linear(m, n, builder.pp(at));
    let convs = convs.into_iter().enumerate().map(conv).collect::<Result<Vec<_>>>()?;
    let layers = layers.into_iter().enumerate().map(layer).collect::<Result<Vec<_>>>()?;
    let images = Tensor::rand(0f32, 1f32, (args.batch, 1, 28, 28), device)?;
    let labels = Tensor::rand(0f32, 9.99f32, args.batch, device)?.to_dtype(DType::U32)?;
    let params = variables.all_vars();
    let mut velocities = params.iter().map(|x| x.zeros_like()).collect::<Result<Vec<_>>>()?;

    let mut step = || -> Result<f32> {
        let x = convs.iter().try_fold(images.clone(), |x, c| x.apply(c)?.relu()?.max_pool2d(2))?;
        let first = x.flatten_from(1)?.apply(&layers[0])?;
        let logits = layers[1..].iter().try_fold(first, |x, layer| x.relu()?.apply(layer))?;
        let loss = candle_nn::loss::cross_entropy(&logits, &labels)?;
        let gradients = loss.backward()?;
        for (param, velocity) in params.iter().zip(&mut velocities) {
            let gradient = gradients.get(param).expect("each parameter is used");
            *velocity = ((&*velocity * 0.9)? + gradient)?.detach();
            param.set(&param.sub(&(&*velocity * 1e-4)?)?)?;
        }
        loss.to_scalar()
    };
    args.report("candle 0.11.1", || assert!(step().expect("a step failed").is_finite()));
    Ok(())
}
