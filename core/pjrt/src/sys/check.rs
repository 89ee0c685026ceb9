//! Checks the declarations against `pjrt-sys`, and against the header in the plugin's wheel.

use std::fmt::Write;
use std::process::Command;

use prost_013::Message;

use super::*;
use crate::{CompileOptions, ElementType, Value, install};

pub struct Struct {
    pub name: &'static str,
    pub size: usize,
    pub slot: Option<usize>,
    /// Name, offset and size.
    pub fields: Vec<(&'static str, usize, usize)>,
    pub offsets_in_pjrt_sys: Vec<usize>,
}

#[test]
fn fields_lie_where_pjrt_sys_has_them() {
    for declared in declarations() {
        for (field, theirs) in declared.fields.iter().zip(declared.offsets_in_pjrt_sys) {
            assert_eq!(field.1, theirs, "{}.{}", declared.name, field.0);
        }
    }
}

#[test]
fn sizes_fields_slots_and_constants_match_the_header() {
    let mut source = String::from("#include \"pjrt_c_api.h\"\n");
    let mut require = |expression: String, value: usize| {
        writeln!(source, "_Static_assert({expression} == {value}, \"\");").unwrap();
    };
    for Struct { name, size, slot, fields, .. } in declarations() {
        require(format!("sizeof({name})"), size);
        for (field, offset, size) in fields {
            let field = field.trim_end_matches('_');
            require(format!("offsetof({name}, {field})"), offset);
            require(format!("sizeof((({name}*)0)->{field})"), size);
        }
        if let Some(slot) = slot {
            let function = name.trim_end_matches("_Args");
            require(format!("offsetof(PJRT_Api, {function})"), size_of::<PJRT_Api>() + 8 * slot);
        }
    }
    for (name, value) in [
        ("API_MAJOR", API_VERSION.0),
        ("API_MINOR", API_VERSION.1),
        ("Extension_Type_FFI", EXTENSION_FFI),
        ("HostBufferSemantics_kImmutableZeroCopy", IMMUTABLE_ZERO_COPY),
        ("Buffer_MemoryLayout_Type_Tiled", 0),
        ("NamedValue_kString", NAMED_STRING),
        ("NamedValue_kInt64", NAMED_INT64),
        ("NamedValue_kInt64List", NAMED_INT64_LIST),
        ("Error_Code_NOT_FOUND", ERROR_NOT_FOUND),
        ("Error_Code_UNAVAILABLE", ERROR_UNAVAILABLE),
        ("NamedValue_kFloat", NAMED_FLOAT),
        ("NamedValue_kBool", NAMED_BOOL),
    ] {
        require(format!("PJRT_{name}"), value as usize);
    }
    use ElementType::*;
    for element in [Pred, S8, S16, S32, S64, U8, U16, U32, U64, F16, F32, F64, Bf16] {
        let name = format!("{element:?}").to_uppercase();
        require(format!("PJRT_Buffer_Type_{name}"), element as usize);
    }

    let plugin = install::CPU.get(install::cache_dir().as_deref(), true).unwrap();
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let mut cc = Command::new("cc");
    cc.arg("-fsyntax-only").arg("-I").arg(plugin.with_file_name("include")).arg(file.path());
    let output = cc.output().expect("this test needs a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn compile_options_decode_with_the_real_schema() {
    use pjrt_sys::protos::xla::{CompileOptionsProto, option_override_proto::Value as Theirs};

    let overrides = [
        ("a", Value::String("text".into()), Theirs::StringField("text".into())),
        ("b", Value::Bool(false), Theirs::BoolField(false)),
        ("c", Value::Int(-3), Theirs::IntField(-3)),
        ("d", Value::Float(0.5), Theirs::DoubleField(0.5)),
    ];
    let options = CompileOptions {
        devices: vec![3, 0, 2],
        overrides: overrides
            .iter()
            .map(|(name, ours, _)| (name.to_string(), ours.clone()))
            .collect(),
    };
    let decoded = CompileOptionsProto::decode(&options.encode()[..]).unwrap();
    for (name, _, theirs) in overrides {
        assert_eq!(decoded.env_option_overrides[name].value, Some(theirs));
    }
    let build = decoded.executable_build_options.unwrap();
    assert_eq!((build.device_ordinal, build.num_replicas, build.num_partitions), (-1, 3, 1));
    assert_eq!(build.debug_options, None);
    let assignment = build.device_assignment.unwrap();
    assert_eq!((assignment.replica_count, assignment.computation_count), (3, 1));
    assert_eq!(assignment.computation_devices[0].replica_device_ids, [3, 0, 2]);
}
