//! The program's file, and whether a host can run it.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use object::elf::{self, FileHeader64};
use object::read::elf::FileHeader;
use object::{Endianness, ReadCache};

/// Prints what [`System::parse`] reads.
pub const DESCRIBE_HOST: &str = "$(uname -sm) $(getconf GNU_LIBC_VERSION 2>/dev/null)";

pub enum Program {
    /// A bare name, which each host looks up.
    Command(OsString),
    File(PathBuf),
}

/// What a host has, or a program needs.
pub struct System {
    name: String,
    processor: String,
    glibc: Option<Vec<u32>>,
}

impl System {
    /// From words such as `Linux x86_64 glibc 2.36`, of which the last two may be absent.
    pub fn parse(text: &str) -> Self {
        let mut words = text.split_whitespace();
        let [name, processor] = [(); 2].map(|()| words.next().unwrap_or("unknown").into());
        Self { name, processor, glibc: words.nth(1).and_then(version) }
    }

    /// A script needs none.
    fn needed_by(mut file: std::fs::File) -> anyhow::Result<Option<Self>> {
        let mut start = Vec::new();
        file.by_ref().take(256).read_to_end(&mut start)?;
        match start[..] {
            [0x7f, b'E', b'L', b'F', ..] => {}
            [0xce | 0xcf, 0xfa, 0xed, 0xfe, ..] | [0xca, 0xfe, 0xba, 0xbe, ..] => {
                bail!("it is built for macOS. Build it on Linux, or in a Linux container")
            }
            [b'M', b'Z', ..] => {
                bail!("it is built for Windows. Build it on Linux, or in a Linux container")
            }
            [b'#', b'!', ..] if start.iter().find(|at| b"\r\n".contains(at)) == Some(&b'\r') => {
                bail!("its lines end as on Windows. Convert it, as with `dos2unix`")
            }
            [b'#', b'!', ..] => return Ok(None),
            _ => bail!("it is neither a Linux program nor a script that starts with #!"),
        }
        let data = &ReadCache::new(file);
        let header = FileHeader64::<Endianness>::parse(data).context("it is no 64-bit program")?;
        let (endian, mut glibc) = (header.endian()?, None);
        let sections = header.sections(endian, data)?;
        if let Some((libraries, link)) = sections.gnu_verneed(endian, data)? {
            let strings = sections.strings(endian, data, link)?;
            for library in libraries {
                for need in library?.1 {
                    let need = need?;
                    let name = String::from_utf8_lossy(need.name(endian, strings)?);
                    if !need.vna_flags.get(endian).contains(elf::VER_FLG_WEAK) {
                        glibc = glibc.max(name.strip_prefix("GLIBC_").and_then(version));
                    }
                }
            }
        }
        let name = match header.e_ident().os_abi {
            elf::ELFOSABI_SYSV | elf::ELFOSABI_GNU => "Linux",
            _ => "another Unix",
        };
        let processor = match header.e_machine(endian) {
            elf::EM_X86_64 => "x86_64",
            elf::EM_AARCH64 => "aarch64",
            elf::EM_PPC64 => "ppc64le",
            elf::EM_RISCV => "riscv64",
            _ => "another processor",
        };
        Ok(Some(Self { name: name.into(), processor: processor.into(), glibc }))
    }
}

fn version(text: &str) -> Option<Vec<u32>> {
    text.split('.').map(|number| number.parse().ok()).collect()
}

/// A program's file as it was at the launch, so that a new build changes no restart.
pub struct Copy {
    pub name: OsString,
    pub bytes: Vec<u8>,
}

impl Program {
    pub fn new(name: &OsStr) -> anyhow::Result<Self> {
        Ok(match name.as_bytes().contains(&b'/') {
            true => Self::File(std::path::absolute(name)?),
            false => Self::Command(name.into()),
        })
    }

    /// What it is called where this machine's files are seen.
    pub fn here(&self) -> &OsStr {
        match self {
            Self::Command(name) => name,
            Self::File(path) => path.as_ref(),
        }
    }

    /// For the name of a job: its own name, in letters that are safe anywhere.
    pub fn title(&self) -> String {
        let name =
            std::path::Path::new(self.here()).file_name().unwrap_or_default().to_string_lossy();
        name.chars().take(32).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect()
    }

    pub fn copy(&self) -> anyhow::Result<Option<Copy>> {
        let Self::File(path) = self else { return Ok(None) };
        let bytes = std::fs::read(path).with_context(|| self.unfit())?;
        Ok(Some(Copy { name: path.file_name().unwrap_or_default().into(), bytes }))
    }

    /// Fails for a file that no host could run.
    pub fn needs(&self) -> anyhow::Result<Needs> {
        let Self::File(path) = self else { return Ok(Needs::default()) };
        let read = || {
            ensure!(path.metadata()?.is_file(), "it is no file");
            System::needed_by(std::fs::File::open(path)?)
        };
        Ok(Needs { unfit: self.unfit(), system: read().with_context(|| self.unfit())? })
    }

    /// One that is absent is left to the keeper, which fails as a shell does.
    pub fn check_runs_here(&self) -> anyhow::Result<()> {
        match self {
            Self::File(path) if !path.exists() => Ok(()),
            _ => self.needs()?.check(
                "this machine",
                &System::parse(&format!("Linux {}", std::env::consts::ARCH)),
            ),
        }
    }

    fn unfit(&self) -> String {
        format!("cannot run {}", self.here().display())
    }
}

/// What a program asks of its hosts.
#[derive(Default)]
pub struct Needs {
    unfit: String,
    system: Option<System>,
}

impl Needs {
    pub fn check(&self, host: &str, found: &System) -> anyhow::Result<()> {
        let Self { unfit, system: Some(System { name, processor, glibc }) } = self else {
            return Ok(());
        };
        ensure!(
            (name, processor) == (&found.name, &found.processor),
            "{unfit}: it is built for {name} on {processor}, and {host} has {} on {}. Build it \
             for that, as with `cargo build --target {}-unknown-linux-gnu`",
            found.name,
            found.processor,
            found.processor
        );
        let shown = |version: &[u32]| Vec::from_iter(version.iter().map(u32::to_string)).join(".");
        match glibc.as_ref().zip(found.glibc.as_ref()) {
            Some((needed, found)) if needed > found => bail!(
                "{unfit}: it needs glibc {}, and {host} has {}. Build it on a system as old as \
                 that, such as in a container",
                shown(needed),
                shown(found)
            ),
            _ => Ok(()),
        }
    }
}

#[test]
fn a_host_must_have_the_processor_and_the_c_library() {
    let needs = Program::File(std::env::current_exe().unwrap()).needs().unwrap();
    let on = |text: &str| needs.check("h", &System::parse(text)).map_err(|error| error.to_string());
    let own = std::env::consts::ARCH;
    assert_eq!(
        [on(&format!("Linux {own} glibc 2.100")), on(&format!("Linux {own}"))],
        [Ok(()), Ok(())]
    );
    assert!(on(&format!("Linux {own} glibc 2.4")).unwrap_err().contains("needs glibc 2."));
    assert!(on("Linux s390x").unwrap_err().contains("h has Linux on s390x"));
    assert!(on(&format!("Darwin {own}")).unwrap_err().contains("h has Darwin"));
}
