//! Optimizers and schedules against Optax, over 20 steps.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gradlo::optim::transforms::Momentum;
use gradlo::optim::*;
use gradlo::prelude::*;
use serde_json::Value;

use crate::common::{assert_close, assert_trees_close, mesh, numbers, values};
use crate::pytorch;

/// Written by `references/optimizers.py`.
static OPTAX: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../references/optimizers.json")).unwrap());

type Model = BTreeMap<String, Param>;

fn waves(phase: usize, dtype: DType) -> Model {
    let shapes = [("bias", &[4][..]), ("large", &[128, 130]), ("tall", &[8, 4]), ("wide", &[4, 8])];
    let wave = |shape: &[usize]| {
        let value = |at: usize| (1.7 * (at * at % 1009) as f64 + 0.9 * phase as f64 + 0.3).sin();
        Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape).cast(dtype)
    };
    shapes.into_iter().map(|(name, shape)| (name.into(), Param::new(wave(shape)))).collect()
}

fn descend(model: &mut Model, optimizer: &mut Optimizer<Model>, noise: &Model) {
    let gradients = model.zip_tensors(noise, |x, noise| x.powi(3) + noise);
    optimizer.update(model, gradients);
}

/// `each` may change the noise before a step, and sees the model after it.
fn run(
    rule: Rule,
    dtype: DType,
    mut each: impl FnMut(usize, &mut Model, &Model),
) -> (Model, Optimizer<Model>) {
    let mut model = waves(0, dtype);
    let (mut optimizer, step) = (Optimizer::new(&model, rule), jit(descend));
    for at in 0..20 {
        let mut noise = waves(at + 1, dtype);
        each(at, &mut noise, &model);
        step.call(&mut model, &mut optimizer, &noise).unwrap();
    }
    assert_eq!(step.compile_count(), 1);
    (model, optimizer)
}

#[track_caller]
fn assert_like_optax(model: &Model, name: &str, tolerance: f64) {
    let sample = model.values().flat_map(|x| values(x).into_iter().step_by(x.size() / 8 + 1));
    assert_close(&sample.collect::<Vec<_>>(), &numbers(&OPTAX["rules"][name]), tolerance, name);
}

fn warmup_cosine() -> Schedule {
    Schedule::warmup(4).then(Schedule::cosine(12, 0.1))
}

fn accumulating() -> Rule {
    adam(0.05).schedule(warmup_cosine()).clip_value(0.5).accumulate(3)
}

#[test]
fn each_rule_takes_the_steps_of_optax() {
    let others = || !Select::matrices();
    let rules = [
        ("sgd", sgd(0.05)),
        ("sgd momentum decay", sgd(0.05).momentum(0.9).weight_decay(0.1)),
        ("nesterov", sgd(0.05).then(Momentum::new(0.9).nesterov())),
        ("adam", adam(0.05)),
        ("adam decay", adam(0.05).betas(0.8, 0.95).epsilon(1e-3).weight_decay(0.1)),
        ("adamw", adamw(0.05)),
        ("adamw by path", adamw(0.05).weight_decay_for("bias", 0.0).weight_decay(0.3)),
        ("two decays", adamw(0.05).weight_decay(0.3).weight_decay_for(others(), 0.1)),
        ("rmsprop", rmsprop(0.01)),
        ("rmsprop momentum", rmsprop(0.01).set("decay", 0.95).momentum(0.5)),
        ("adagrad", adagrad(0.1)),
        ("adafactor", adafactor(0.05)),
        ("lion", lion(0.01)),
        ("lamb", lamb(0.05).weight_decay(0.1)),
        ("muon", muon(0.05, Select::matrices()).weight_decay(0.1)),
        ("clip norm", sgd(0.05).clip_norm(95.0)),
        ("clip value", sgd(0.05).clip_value(0.5)),
        ("rates by path", adam(0.05).scale_rate(others(), 0.2)),
        ("schedule", adam(0.05).schedule(warmup_cosine())),
        ("accumulate", accumulating()),
    ];
    assert_eq!(rules.len() + 2, OPTAX["rules"].as_object().unwrap().len());
    for (name, rule) in rules {
        // Optax computes a few settings in f32, even for f64 parameters.
        assert_like_optax(&run(rule.clone(), DType::F64, |_, _, _| {}).0, name, 2e-7);
        if ["adamw", "adafactor", "muon"].contains(&name) {
            assert_like_optax(&run(rule, DType::F32, |_, _, _| {}).0, name, 5e-5);
        }
    }
}

#[test]
fn gradients_that_are_not_finite_are_skipped() {
    let (model, optimizer) = run(accumulating().skip_non_finite(), DType::F64, |at, noise, _| {
        if let Some(wide) = noise.get_mut("wide").filter(|_| at % 6 == 2) {
            wide.set(wide.at((3, 7)).set(f64::NAN));
        }
    });
    assert_like_optax(&model, "skip", 2e-7);
    assert_eq!((values(&optimizer.skipped()), values(&optimizer.steps())), (vec![3.0], vec![5.0]));
}

#[test]
fn the_average_is_that_of_optax() {
    let mut average = Average::exponential(&waves(0, DType::F64), 0.8);
    let (model, _) = run(adam(0.05), DType::F64, |at, _, model| {
        if at > 0 {
            average.update(model);
        }
    });
    average.update(&model);
    assert_like_optax(&average.of(&model), "average", 2e-7);
}

#[test]
fn each_schedule_is_that_of_optax() {
    for (name, schedule) in [
        ("warmup", Schedule::warmup(5)),
        ("linear", Schedule::linear(12, 1.0, 0.2)),
        ("cosine", Schedule::warmup(0).then(Schedule::cosine(15, 0.1))),
        ("warmup cosine", warmup_cosine()),
        ("step", Schedule::step(6, 0.5)),
        ("milestones", Schedule::milestones([11, 3], 0.1)),
    ] {
        assert_close(
            &values(&schedule.at(&Tensor::arange(20))),
            &numbers(&OPTAX["schedules"][name]),
            1e-6,
            name,
        );
    }
}

#[test]
fn across_devices_the_loss_scale_follows_pytorch_when_one_device_overflows() {
    let (stored, mut scale) = (pytorch("loss scale"), LossScale::new(1024.0, 3));
    let mut x = Param::new(stored.get("start").unwrap().clone());
    let mut optimizer = Optimizer::new(&x, sgd(0.1).skip_non_finite());
    let step = replicate(
        &mesh(2),
        |x: &mut Param, optimizer: &mut Optimizer<Param>, scale: &mut LossScale, factor: Tensor| {
            let (_, gradient) = scale.value_and_grad(&*x, |x| (x * x * factor).sum());
            optimizer.update(x, gradient.pmean());
        },
    );
    for (at, expected) in values(stored.get("history").unwrap()).chunks(2).enumerate() {
        let factors =
            Tensor::new([1.0, if [2, 3].contains(&(at % 7)) { f32::INFINITY } else { 1.0 }]);
        step.call(&mut x, &mut optimizer, &mut scale, factors).unwrap();
        assert_eq!(values(scale.scale()), expected[..1], "step {at}");
        assert_close(&values(&x), &expected[1..], 1e-5, "the parameter");
    }
}

#[test]
fn across_devices_norms_and_factors_are_those_of_whole_parameters() {
    // Adafactor's means stay whole.
    let spec = Spec::by_path(|path| match path.contains("factored") && path.ends_with("large") {
        true => Spec::whole(),
        false => Spec::split(0, Mesh::DATA),
    });
    let step = shard_map(&mesh(4), vec![spec; 3], [Spec::whole()], descend);
    for rule in [
        adafactor(0.05),
        lamb(0.05).clip_norm(1.0).skip_non_finite(),
        muon(0.05, Select::matrices()),
        sgd(1.0).clip_norm(1.0),
    ] {
        let [mut split, mut whole] = [(); 2].map(|()| waves(0, DType::F64));
        let mut optimizers = [(); 2].map(|()| Optimizer::new(&whole, rule.clone()));
        for noise in [1, 2].map(|phase| waves(phase, DType::F64)) {
            step.call(&mut split, &mut optimizers[0], &noise).unwrap();
            jit(descend).call(&mut whole, &mut optimizers[1], &noise).unwrap();
        }
        assert_trees_close(&split, &whole, 1e-9, &format!("{rule:?}"));
    }
}

#[test]
fn half_precision_parameters_have_f32_state_and_settings_change_without_a_trace() {
    let mut x = Param::new(Tensor::from(4.0).cast(DType::Bf16));
    let mut optimizer = Optimizer::new(&x, adamw(0.5).weight_decay(0.0));
    assert!(
        optimizer.named_tensors().iter().all(|(_, x)| matches!(x.dtype(), DType::F32 | DType::I32))
    );
    let step = jit(|x: &mut Param, optimizer: &mut Optimizer<Param>| {
        optimizer.update(x, x.map_tensors(Tensor::zeros_like))
    });
    step.call(&mut x, &mut optimizer).unwrap();
    optimizer.set("weight_decay", 0.5);
    step.call(&mut x, &mut optimizer).unwrap();
    assert_eq!((values(&x), x.dtype(), step.compile_count()), (vec![3.0], DType::Bf16, 1));
    assert_eq!(values(&global_norm(&[3.0, 4.0].map(|value| Param::new(value.into())))), [5.0]);
}

#[test]
fn restored_settings_stay_with_their_groups() {
    let mut pair = [0.0, 0.0].map(|value| Param::new(value.into()));
    let saved =
        Weights::of(&Optimizer::new(&pair, sgd(1.0).scale_rate("0", 0.5).scale_rate("1", 2.0)))
            .unwrap();
    let mut optimizer = Optimizer::new(&pair, sgd(1.0).scale_rate("1", 2.0).scale_rate("0", 0.5));
    saved.load_into(&mut optimizer).unwrap();
    optimizer.update(&mut pair, [1.0, 1.0].map(|value| Param::new(value.into())));
    assert_eq!(pair.each_ref().map(|x| values(x)[0]), [-0.5, -2.0]);
    Optimizer::new(&pair, adamw(1.0).weight_decay_for("0", 0.5)).set("weight_decay", 0.0);
}
