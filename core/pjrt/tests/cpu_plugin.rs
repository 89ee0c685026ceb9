//! The safe types on the real CPU plugin.

use std::sync::{Arc, LazyLock, mpsc};

use gradlo_pjrt::ffi::{Call, Handler};
use gradlo_pjrt::{
    Buffer, Client, CompileOptions, ElementType, Executable, Plugin, Value, install,
};

static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    let path = install::CPU.get(install::cache_dir().as_deref(), true).unwrap();
    let options = [("cpu_device_count", Value::Int(2))];
    let client = Plugin::start(&path, &[("TF_CPP_MIN_LOG_LEVEL", "3")], &options, None).unwrap();
    client.plugin().register::<Scale>().unwrap();
    client
});

struct Scale;

impl Handler for Scale {
    const NAME: &str = "scale";

    fn run(mut call: Call) -> Result<(), String> {
        let factor = call.attribute("factor") as f32;
        assert!(factor > 0.0, "a negative factor");
        let input = bytemuck::cast_slice::<_, f32>(call.inputs().next().unwrap().unwrap().bytes);
        let output = bytemuck::cast_slice_mut(call.output().unwrap().bytes);
        output.iter_mut().zip(input).for_each(|(y, x): (&mut f32, _)| *y = factor * x);
        Ok(())
    }
}

fn upload(values: [f32; 2], device: usize) -> Buffer {
    let bytes = Arc::new(bytemuck::cast_slice::<_, u8>(&values).to_vec());
    CLIENT.upload(bytes, 0, ElementType::F32, &[2], &CLIENT.devices()[device]).unwrap()
}

fn download(buffer: &Buffer) -> gradlo_pjrt::Result<[f32; 2]> {
    let mut values = [0.0; 2];
    buffer.download(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
}

/// Compiles `%y = body` of one `tensor<2xf32>`, called `%x`, which has the given attributes.
fn compile(attributes: &str, body: &str, devices: &[usize]) -> gradlo_pjrt::Result<Executable> {
    let module = format!(
        "func.func @main(%x: tensor<2xf32> {{{attributes}}}) -> tensor<2xf32> {{
           %y = {body} : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
           return %y : tensor<2xf32>
         }}"
    );
    CLIENT.compile(&module, &CompileOptions { devices: devices.to_vec(), ..Default::default() })
}

const DOUBLE: &str = r#""stablehlo.add"(%x, %x)"#;

#[test]
fn describes_its_devices() {
    assert_eq!(CLIENT.platform(), "cpu");
    let devices = CLIENT.devices().iter().map(|d| (d.id(), d.is_local()));
    assert_eq!(devices.collect::<Vec<_>>(), [(0, true), (1, true)]);
}

#[test]
fn a_stored_program_runs_on_two_devices() {
    let bytes = compile("", DOUBLE, &[0, 1]).unwrap().serialize().unwrap();
    let program = CLIENT.deserialize(&bytes).unwrap();
    let results = program.execute(&[upload([1.0, 2.0], 0), upload([3.0, 4.0], 1)], &[]).unwrap();
    let (sender, receiver) = mpsc::channel();
    results[1].ready().unwrap().on_ready(move |outcome| sender.send(outcome).unwrap()).unwrap();
    receiver.recv().unwrap().unwrap();
    assert!(results[1].ready().unwrap().is_ready().unwrap());
    assert_eq!([0, 1].map(|i| download(&results[i]).unwrap()), [[2.0, 4.0], [6.0, 8.0]]);
    assert_eq!(program.memory_use().unwrap().results, 8);
}

#[test]
fn a_donated_buffer_is_an_error_and_a_kept_one_is_whole() {
    let program = compile("tf.aliasing_output = 0 : i32", DOUBLE, &[0]).unwrap();
    let x = program.execute([&upload([1.0, 2.0], 0)], &[]).unwrap().remove(0);
    let kept = program.execute([&x], &[0]).unwrap();
    assert_eq!((download(&x).unwrap(), download(&kept[0]).unwrap()), ([2.0, 4.0], [4.0, 8.0]));
    assert_eq!(download(&program.execute([&x], &[]).unwrap()[0]).unwrap(), [4.0, 8.0]);
    assert!(x.is_donated() && download(&x).is_err());
}

#[test]
fn a_handler_runs_and_its_panic_is_an_error() {
    let run = |factor: i64| {
        let body = format!(
            "stablehlo.custom_call @scale(%x, %x) {{api_version = 4 : i32, backend_config = \
             {{factor = {factor} : i64}}}}"
        );
        download(&compile("", &body, &[0])?.execute([&upload([1.0, 2.0], 0)], &[])?[0])
    };
    assert_eq!(run(3).unwrap(), [3.0, 6.0]);
    assert!(run(-1).unwrap_err().to_string().contains("scale panicked: a negative factor"));
}

#[test]
fn misuse_is_an_error() {
    assert!(compile("", "nonsense", &[0]).is_err());
    assert!(compile("", DOUBLE, &[5]).is_err());
    assert!(CLIENT.deserialize(b"nonsense").is_err());
    let program = compile("", DOUBLE, &[0]).unwrap();
    assert!(program.execute([], &[]).is_err());
    assert!(program.execute([&upload([0.0; 2], 1)], &[]).is_err());
    assert!(upload([0.0; 2], 0).download(&mut [0; 4]).is_err());
    let device = &CLIENT.devices()[0];
    assert!(CLIENT.upload(Arc::new([0; 8]), 4, ElementType::F32, &[2], device).is_err());
}
