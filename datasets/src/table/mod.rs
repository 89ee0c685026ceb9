//! CSV files, as programs and spreadsheets save them.

mod layout;
mod number;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use gradlo_core::bytes::{Bytes, unreadable};
use gradlo_core::{Error, Result, Tensor};
use layout::{Cells, Header, folded};
use number::Mark;
use rayon::prelude::*;

/// The cells of a CSV file, by the names of their columns.
///
/// The separator may be a comma, a semicolon, a tab or a bar, and the text UTF-8, or UTF-16 with
/// its byte order mark. Titles above the header and empty rows are passed over, and so are the
/// letter case of names and the spaces around cells. Whatever could be read in two ways is an
/// error.
///
/// ```
/// # use gradlo::{datasets::{Rows, Table}, prelude::*};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("iris.csv");
/// std::fs::write(&path, "Irises;;\r\nLength;Width;Species\r\n5,1;3,5;setosa\r\n7;3,2;versicolor\r\n")?;
/// let table = Table::read(&path, ["species"])?;
/// let classes = table.distinct("species")?;
/// let rows = Rows::new((table.numbers(table.except(["species"])?)?, table.labels("species", &classes)?))?;
/// assert_eq!(rows.batch(&[1])?.0.to_vec::<f32>()?, [7.0, 3.2]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    path: PathBuf,
    cells: Cells,
    /// The decimal mark, if it was given.
    mark: Option<Mark>,
    missing: Option<f32>,
}

impl Table {
    /// Reads a file whose header is the first row that has all these names. One will do.
    pub fn read(
        path: impl AsRef<Path>,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        Self::open(path.as_ref(), Header::Having(owned(names)))
    }

    /// Reads a file that has no header, and calls its columns by these names.
    pub fn read_without_header(
        path: impl AsRef<Path>,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        Self::open(path.as_ref(), Header::Given(owned(names)))
    }

    fn open(path: &Path, header: Header) -> Result<Self> {
        let file = Bytes::map(path)?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&file);
        if is_malformed || text.contains('\0') {
            return Err(unreadable(path, "it is not text in UTF-8: save it as \"CSV UTF-8\""));
        }
        let cells = Cells::parse(&text, &header).map_err(|cause| unreadable(path, cause))?;
        Ok(Self { path: path.into(), cells, mark: None, missing: None })
    }

    /// Says whether `1,234` is a little over one or over a thousand, for a file that does not show
    /// it.
    #[must_use]
    pub fn decimal_comma(self, is_comma: bool) -> Self {
        Self { mark: Some(if is_comma { Mark::Comma } else { Mark::Point }), ..self }
    }

    /// The number for a cell that is empty or says `NA`, `NaN` or `null`, which otherwise is an
    /// error.
    #[must_use]
    pub fn missing(self, value: f32) -> Self {
        Self { missing: Some(value), ..self }
    }

    /// The names of the columns, in the file's order. Columns without a name are left out.
    pub fn columns(&self) -> Vec<&str> {
        self.cells.names.iter().map(String::as_str).filter(|name| !name.is_empty()).collect()
    }

    /// The [`columns`](Self::columns) other than these.
    pub fn except(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<&str>> {
        let left_out = self.find_all(names)?;
        let all = self.cells.names.iter().enumerate();
        Ok(all
            .filter(|(at, name)| !left_out.contains(at) && !name.is_empty())
            .map(|(_, name)| &name[..])
            .collect())
    }

    /// The cells of a column.
    pub fn texts(&self, column: &str) -> Result<Vec<&str>> {
        Ok(self.cells.column(self.find(column)?).collect())
    }

    /// The columns as f32 `[rows, columns]`. Digits may be grouped, a percentage is divided by 100,
    /// and `true` and `false` are 1 and 0.
    pub fn numbers(&self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Tensor> {
        let columns = self.find_all(columns)?;
        let values = self.convert(&columns, |value| match value {
            Some(value) => {
                Some(value as f32).filter(|value| value.is_finite()).ok_or("is too large for f32")
            }
            None => self.missing.ok_or("has no value: fill it in, or call `missing`"),
        })?;
        Ok(Tensor::from_vec(values, [self.cells.lines.len(), columns.len()]))
    }

    /// A column of whole numbers, as i32 `[rows]`.
    pub fn integers(&self, column: &str) -> Result<Tensor> {
        let values = self.convert(&[self.find(column)?], |value| {
            match value.or(self.missing.map(f64::from)) {
                Some(value) if f64::from(value as i32) == value => Ok(value as i32),
                _ => Err("is no whole number in the range of i32"),
            }
        })?;
        Ok(Tensor::from_vec(values, [self.cells.lines.len()]))
    }

    /// The different texts of a column, sorted: the classes for [`labels`](Self::labels). Two that
    /// differ only in letter case, in how an accent is encoded, or as `1` and `1.0` do, are an
    /// error, since they may be one class or two.
    pub fn distinct(&self, column: &str) -> Result<Vec<String>> {
        let (texts, column) = (self.texts(column)?, self.find(column)?);
        let number = |text: &str| text.parse::<f64>().ok().filter(|value| value.abs() < 1e15);
        let mut spellings = HashMap::new();
        let mut seen = HashSet::new();
        for (row, &text) in texts.iter().enumerate().filter(|(_, text)| seen.insert(**text)) {
            let first = *spellings
                .entry(number(text).map_or(folded(text), |value| value.to_string()))
                .or_insert(text);
            if text.is_empty() {
                return Err(self.mistake(row, column, "has no class"));
            }
            if first != text {
                let why = format!(
                    "may or may not be the class {first:?}: give `labels` a list of your own"
                );
                return Err(self.mistake(row, column, &why));
            }
        }
        let mut classes: Vec<_> = spellings.into_values().collect();
        let key = |class: &str| (number(class), folded(class));
        classes.sort_by(|a, b| key(a).partial_cmp(&key(b)).expect("no number is NaN"));
        Ok(classes.into_iter().map(String::from).collect())
    }

    /// The position of each cell of a column among `classes`, as i32 `[rows]`. Letter case counts
    /// only between classes that differ in nothing else.
    pub fn labels(&self, column: &str, classes: &[impl AsRef<str>]) -> Result<Tensor> {
        let (texts, column) = (self.texts(column)?, self.find(column)?);
        let position = positions(classes);
        let label = |(row, text): (_, &&str)| match position(text) {
            Ok(label) => Ok(label as i32),
            Err(_) => Err(self.mistake(row, column, "is not exactly one of the classes")),
        };
        Ok(Tensor::from_vec(
            texts.iter().enumerate().map(label).collect::<Result<_>>()?,
            [texts.len()],
        ))
    }

    fn find(&self, name: &str) -> Result<usize> {
        Ok(self.find_all([name])?[0])
    }

    fn find_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<usize>> {
        let position = positions(&self.cells.names);
        let find = |name: &str| {
            position(name).map_err(|count| {
                let some: Vec<_> = self.columns().into_iter().take(40).collect();
                unreadable(
                    &self.path,
                    format!("it has {count} columns named {name:?} among {some:?}"),
                )
            })
        };
        names.into_iter().map(|name| find(name.as_ref())).collect()
    }

    /// The columns' values row by row, as `convert` takes them. It gets `None` for a missing one.
    fn convert<T: Clone + Default + Send>(
        &self,
        columns: &[usize],
        convert: impl Fn(Option<f64>) -> Result<T, &'static str> + Sync,
    ) -> Result<Vec<T>> {
        let marks = match self.mark {
            Some(_) => vec![self.mark; columns.len()],
            None => number::marks(&self.cells, columns),
        };
        let mut values = vec![T::default(); self.cells.lines.len() * columns.len()];
        let rows = values.par_chunks_mut(columns.len().max(1)).enumerate().with_min_len(1024);
        let first_mistake = rows.find_map_first(|(row, values)| {
            values.iter_mut().zip(columns.iter().zip(&marks)).find_map(
                |(value, (&column, &mark))| {
                    let read = number::read(self.cells.get(row, column), mark).and_then(&convert);
                    read.map(|read| *value = read).err().map(|why| self.mistake(row, column, why))
                },
            )
        });
        first_mistake.map_or(Ok(values), Err)
    }

    fn mistake(&self, row: usize, column: usize, why: &str) -> Error {
        let (line, name, cell) =
            (self.cells.lines[row], &self.cells.names[column], self.cells.get(row, column));
        unreadable(&self.path, format!("in line {line}, column {name:?}, \"{cell:.60}\" {why}"))
    }
}

fn owned(names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    names.into_iter().map(|name| name.as_ref().into()).collect()
}

/// Looks up the one place of a name, as it is spelt or else in any case, or how many it has.
fn positions(names: &[impl AsRef<str>]) -> impl Fn(&str) -> Result<usize, usize> {
    let [exact, alike] = [str::to_owned, folded].map(|key| {
        let mut places = HashMap::<_, Vec<_>>::new();
        for (at, name) in names.iter().enumerate() {
            places.entry(key(name.as_ref())).or_default().push(at);
        }
        places
    });
    move |name| match exact.get(name).or_else(|| alike.get(&folded(name))).map(Vec::as_slice) {
        Some(&[only]) => Ok(only),
        others => Err(others.map_or(0, <[_]>::len)),
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Table({:?}, with {:?})", self.path, self.columns())
    }
}
