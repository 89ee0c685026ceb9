//! Wrong shapes and dtypes panic at the user's line, and say what was found.

use gradlo::prelude::*;

use crate::common::{assert_panics, mesh};

#[test]
fn shapes() {
    let x = Tensor::zeros([32, 784]);
    assert_panics(
        "matmul: cannot multiply f32[32, 784] by f32[512, 256]: the inner sizes 784 and 512 differ",
        || x.matmul(&Tensor::zeros([512, 256])),
    );
    let layer = Linear::new(&mut Rng::new(0), 3, 2);
    assert_panics("the inner sizes 784 and 3 differ", || layer.forward(&x));
    assert_panics("the inner sizes 784 and 3 differ", || {
        jit(|x: Tensor| grad(&layer, |l| l.forward(&x).sum())).call(&x)
    });
    assert_panics("the inner sizes 784 and 3 differ", || {
        replicate(&mesh(8), |x: Tensor| layer.forward(&x)).call(&x)
    });
    assert_panics("add: cannot broadcast f32[32, 784] with f32[32]", || &x + Tensor::zeros([32]));
    assert_panics("do not fill the shape [-1, 5]", || x.reshape([-1, 5]));
    assert_panics("may have one -1", || x.reshape([-1, -1]));
    assert_panics("cannot broadcast f32[32, 784] to [784]", || x.broadcast_to([784]));
    assert_panics("sum: f32[32, 784] has no axis 2", || x.sum_along(2));
    assert_panics("names axis 1 of f32[32, 784] twice", || x.mean_along([1, -1]));
    assert_panics("must name each of the 2 axes", || x.transpose([0]));
    assert_panics("max: f32[0] is empty", || Tensor::zeros([0]).max());
    assert_panics("argmax: axis 0 of f32[0] is empty", || Tensor::zeros([0]).argmax(0));
    assert_panics("their other sizes differ", || Tensor::concat([&x, &Tensor::zeros([32, 1])], 0));
    assert_panics("leading sizes of f32[32, 784]", || x.masked_mean(&Tensor::full([784], true)));
    assert_panics("f32[2, 2] needs 4 values, not 3", || Tensor::from_vec(vec![0f32; 3], [2, 2]));
    assert_panics("larger than the limit", || x.broadcast_to([1 << 40, 32, 784]));
    assert_panics("the loss is f32[32, 784], not a scalar", || grad(&x, |x| x * 2));
    assert_panics("f32[32, 784] has become f32[1]", || jvp(&x, &Tensor::zeros([1]), |x| x * 2));
    assert_eq!((&x + 1).sum().item::<f32>().unwrap(), 25_088.0, "a panic has left a trace open");
}

#[test]
fn dtypes_need_a_cast() {
    let (float, int) = (Tensor::ones([2]), Tensor::arange(2));
    assert_panics("multiply: f32[2] and i32[2] differ in dtype", || &float * &int);
    assert_panics("f32[2] and f64[2] differ in dtype", || float.matmul(&Tensor::new([0.5, 0.5])));
    assert_panics("0.5 is not a value of i32", || &int * 0.5);
    assert_panics("300 is not a value of u8", || Tensor::new(1u8) + 300);
    assert_panics("divide: needs floats", || &int / 2);
    assert_panics("exp: needs floats", || int.exp());
    assert_panics("the condition is f32", || float.select(1, 0));
    assert_panics("grad: needs floats", || grad(&float, |x| x.argmax(0)));
}

#[test]
fn an_index_on_the_host_is_checked() {
    let logits = Tensor::zeros([2, 10]);
    assert_panics("the label 10 at position 1 is out of range for 10", || {
        cross_entropy(&logits, &Tensor::new([0, 10]))
    });
    assert_panics("the label -1 at position 0", || {
        grad(&logits, |x| cross_entropy(x, &Tensor::new([-1, 0])).sum())
    });
    assert_panics("need integer labels of shape [2]", || {
        cross_entropy(&logits, &Tensor::new([[0], [1]]))
    });
    assert_panics("8..11 is out of range for axis 1", || logits.slice_along(8..11, 1));
}
