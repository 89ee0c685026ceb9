//! A client and its devices.

use crate::plugin::call;
use crate::sys::{self, Handle, PJRT_NamedValue_Value as Raw};
use crate::{KeyValues, Plugin, Result, Value, key_values};

/// The connection to one platform's devices. Made by [`Plugin::start`].
pub struct Client {
    pub(crate) plugin: Plugin,
    pub(crate) handle: Handle,
    platform: String,
    platform_version: String,
    devices: Vec<Device>,
}

// SAFETY: PJRT clients are thread-safe, and this one is never destroyed.
unsafe impl Send for Client {}
// SAFETY: as above.
unsafe impl Sync for Client {}

impl Client {
    pub(crate) fn new(
        plugin: Plugin,
        options: &[(&str, Value)],
        store: Option<&'static dyn KeyValues>,
    ) -> Result<Self> {
        let options: Vec<_> = options.iter().map(|(name, value)| named(name, value)).collect();
        // SAFETY: the options outlive the first call, and the client that it makes owns all that
        // the other calls return.
        unsafe {
            let (create_options, num_options) = (options.as_ptr(), options.len());
            let callbacks = store.map(key_values::callbacks).unwrap_or_default();
            let args = sys::PJRT_Client_Create_Args { create_options, num_options, ..callbacks };
            let client = plugin.call(args)?.client;
            let name = call!(plugin, PJRT_Client_PlatformName_Args { client })?;
            let version = call!(plugin, PJRT_Client_PlatformVersion_Args { client })?;
            let list = call!(plugin, PJRT_Client_Devices_Args { client })?;
            let devices = sys::slice(list.devices, list.num_devices).iter();
            Ok(Self {
                plugin,
                handle: client,
                platform: sys::string(name.platform_name, name.platform_name_size),
                platform_version: sys::string(
                    version.platform_version,
                    version.platform_version_size,
                ),
                devices: devices
                    .map(|&device| Device::new(plugin, device))
                    .collect::<Result<_>>()?,
            })
        }
    }

    /// The plugin behind this client.
    pub fn plugin(&self) -> Plugin {
        self.plugin
    }

    /// The platform's name, such as `cpu`, `cuda` or `tpu`.
    pub fn platform(&self) -> &str {
        &self.platform
    }

    /// The version of the platform's software, in its own words.
    pub fn platform_version(&self) -> &str {
        &self.platform_version
    }

    /// The devices of all processes.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }
}

/// The result borrows from `name` and `value`.
fn named(name: &str, value: &Value) -> sys::PJRT_NamedValue {
    let (type_, string_value, value_size) = match *value {
        Value::String(ref s) => (sys::NAMED_STRING, Raw { string_value: s.as_ptr() }, s.len()),
        Value::Bool(bool_value) => (sys::NAMED_BOOL, Raw { bool_value }, 1),
        Value::Int(int64_value) => (sys::NAMED_INT64, Raw { int64_value }, 1),
        Value::Ints(ref all) => {
            (sys::NAMED_INT64_LIST, Raw { int64_array_value: all.as_ptr() }, all.len())
        }
        Value::Float(float_value) => (sys::NAMED_FLOAT, Raw { float_value }, 1),
    };
    let (name, name_size) = (name.as_ptr(), name.len());
    sys::PJRT_NamedValue { name, name_size, type_, string_value, value_size, ..Default::default() }
}

/// One device of a [`Client`].
#[derive(Debug)]
pub struct Device {
    pub(crate) handle: Handle,
    id: usize,
    kind: String,
    /// Those that are integers, or lists of them.
    attributes: Vec<(String, Vec<i64>)>,
    is_local: bool,
}

// SAFETY: a device is thread-safe, and lives as long as its client, which is never destroyed.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    /// `device` belongs to a client of `plugin`.
    unsafe fn new(plugin: Plugin, device: Handle) -> Result<Self> {
        // SAFETY: the device owns its description and the description's strings.
        unsafe {
            let device_description =
                call!(plugin, PJRT_Device_GetDescription_Args { device })?.device_description;
            let kind = call!(plugin, PJRT_DeviceDescription_Kind_Args { device_description })?;
            let all = call!(plugin, PJRT_DeviceDescription_Attributes_Args { device_description })?;
            let integers = |named: &sys::PJRT_NamedValue| {
                let values = match named.type_ {
                    sys::NAMED_INT64 => vec![named.string_value.int64_value],
                    sys::NAMED_INT64_LIST => {
                        sys::slice(named.string_value.int64_array_value, named.value_size).to_vec()
                    }
                    _ => return None,
                };
                Some((sys::string(named.name, named.name_size), values))
            };
            Ok(Self {
                handle: device,
                id: call!(plugin, PJRT_DeviceDescription_Id_Args { device_description })?.id
                    as usize,
                attributes: sys::slice(all.attributes, all.num_attributes)
                    .iter()
                    .filter_map(integers)
                    .collect(),
                kind: sys::string(kind.device_kind, kind.device_kind_size),
                is_local: call!(plugin, PJRT_Device_IsAddressable_Args { device })?.is_addressable,
            })
        }
    }

    /// A number that is unique among the devices of all processes.
    pub fn id(&self) -> usize {
        self.id
    }

    /// An attribute that is an integer or a list of them, such as a TPU's `coords`.
    pub fn attribute(&self, name: &str) -> Option<&[i64]> {
        self.attributes.iter().find(|(own, _)| own == name).map(|(_, values)| &values[..])
    }

    /// The model of the device, in the vendor's words.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Whether this process can put data on the device and run programs there.
    pub fn is_local(&self) -> bool {
        self.is_local
    }
}
