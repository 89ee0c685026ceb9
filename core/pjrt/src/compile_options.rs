//! Compile options, and the part of XLA's `compile_options.proto` that carries them.

use std::collections::BTreeMap;

use prost::{Message, Oneof};

use crate::Value;

/// Where a program is to run, and how it is compiled.
#[derive(Clone, Debug, Default)]
pub struct CompileOptions {
    /// The id of each replica's device.
    pub devices: Vec<usize>,
    /// Fields of XLA's `DebugOptions`. An unknown name is an error from the compiler.
    pub overrides: BTreeMap<String, Value>,
}

impl CompileOptions {
    /// The `CompileOptionsProto`. Equal options give equal bytes.
    pub fn encode(&self) -> Vec<u8> {
        let replicas = self.devices.len();
        let replica_device_ids = self.devices.iter().map(|&id| id as i64).collect();
        let build = BuildOptions {
            device_ordinal: -1,
            num_replicas: replicas as i64,
            num_partitions: 1,
            device_assignment: Some(DeviceAssignment {
                replica_count: replicas as i32,
                computation_count: 1,
                computation_devices: vec![ComputationDevices { replica_device_ids }],
            }),
        };
        let overrides = self.overrides.iter().map(|(name, value)| {
            let value = match *value {
                Value::String(ref text) => OverrideValue::String(text.clone()),
                Value::Bool(flag) => OverrideValue::Bool(flag),
                Value::Int(number) => OverrideValue::Int(number),
                Value::Ints(ref all) => {
                    OverrideValue::String(Vec::from_iter(all.iter().map(i64::to_string)).join(","))
                }
                Value::Float(number) => OverrideValue::Double(number.into()),
            };
            (name.clone(), Override { value: Some(value) })
        });
        Options { build: Some(build), overrides: overrides.collect() }.encode_to_vec()
    }
}

#[derive(Message)]
struct Options {
    #[prost(message, tag = "3")]
    build: Option<BuildOptions>,
    #[prost(btree_map = "string, message", tag = "7")]
    overrides: BTreeMap<String, Override>,
}

/// Has no `debug_options`, which would replace all of XLA's defaults.
#[derive(Message)]
struct BuildOptions {
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(int64, tag = "4")]
    num_replicas: i64,
    #[prost(int64, tag = "5")]
    num_partitions: i64,
    #[prost(message, tag = "9")]
    device_assignment: Option<DeviceAssignment>,
}

#[derive(Message)]
struct DeviceAssignment {
    #[prost(int32, tag = "1")]
    replica_count: i32,
    #[prost(int32, tag = "2")]
    computation_count: i32,
    #[prost(message, repeated, tag = "3")]
    computation_devices: Vec<ComputationDevices>,
}

#[derive(Message)]
struct ComputationDevices {
    #[prost(int64, repeated, tag = "1")]
    replica_device_ids: Vec<i64>,
}

#[derive(Message, PartialEq)]
struct Override {
    #[prost(oneof = "OverrideValue", tags = "1, 2, 3, 4")]
    value: Option<OverrideValue>,
}

#[derive(Oneof, PartialEq)]
enum OverrideValue {
    #[prost(string, tag = "1")]
    String(String),
    #[prost(bool, tag = "2")]
    Bool(bool),
    #[prost(int64, tag = "3")]
    Int(i64),
    #[prost(double, tag = "4")]
    Double(f64),
}
