//! Markdown tables, printed row by row so that a long run shows its progress.

/// What a column's values should be.
#[derive(Clone, Copy)]
pub enum Target {
    /// The geometric mean is at least this.
    Mean(f64),
    /// The geometric mean is at least the first number, and every value at least the second.
    MeanAndEach(f64, f64),
    /// Every value is at most this.
    AtMost(f64),
    /// A ratio whose mean is shown only for information.
    None,
}

pub struct Column {
    title: String,
    unit: &'static str,
    target: Option<Target>,
    values: Vec<f64>,
}

/// A column of plain measurements.
pub fn figure(title: &str, unit: &'static str) -> Column {
    Column { title: title.to_owned(), unit, target: None, values: Vec::new() }
}

/// A column of how many times faster ptprof is.
pub fn ratio(title: &str, target: Target) -> Column {
    figure(title, "x").with(target)
}

impl Column {
    pub fn with(self, target: Target) -> Self {
        Column { target: Some(target), ..self }
    }

    /// With three significant digits.
    fn show(&self, value: f64) -> String {
        let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize;
        format!("{value:.decimals$}{}", self.unit)
    }

    fn mean(&self) -> f64 {
        (self.values.iter().map(|value| value.ln()).sum::<f64>() / self.values.len() as f64).exp()
    }

    fn mean_cell(&self) -> String {
        match self.target {
            None | Some(Target::AtMost(_)) => String::new(),
            Some(_) => format!("**{}**", self.show(self.mean())),
        }
    }

    fn target_cell(&self) -> String {
        let (unit, mut values) = (self.unit, self.values.iter());
        let (target, is_met) = match self.target {
            None | Some(Target::None) => return String::new(),
            Some(Target::Mean(mean)) => (format!("{mean}{unit}"), self.mean() >= mean),
            Some(Target::MeanAndEach(mean, each)) => (
                format!("{mean}{unit}, each {each}{unit}"),
                self.mean() >= mean && values.all(|&value| value >= each),
            ),
            Some(Target::AtMost(most)) => {
                (format!("at most {most}{unit}"), values.all(|&value| value <= most))
            }
        };
        format!("{target}: {}", if is_met { "met" } else { "**missed**" })
    }
}

pub struct Table(Vec<Column>);

impl Table {
    /// Prints the heading, a paragraph of explanation and the titles.
    pub fn start(heading: &str, note: &str, rows: &str, columns: Vec<Column>) -> Self {
        println!("\n### {heading}\n\n{note}\n");
        print_row(rows, columns.iter().map(|column| column.title.clone()));
        println!("|---|{}", "--:|".repeat(columns.len()));
        Table(columns)
    }

    pub fn row(&mut self, name: &str, values: &[f64]) {
        assert_eq!(values.len(), self.0.len());
        self.0.iter_mut().zip(values).for_each(|(column, &value)| column.values.push(value));
        print_row(name, self.0.iter().zip(values).map(|(column, &value)| column.show(value)));
    }

    /// Prints the means and the targets.
    pub fn finish(self) {
        self.summary("Geometric mean", Column::mean_cell);
        self.summary("Target", Column::target_cell);
    }

    fn summary(&self, name: &str, cell: fn(&Column) -> String) {
        if self.0.iter().any(|column| !cell(column).is_empty()) {
            print_row(name, self.0.iter().map(cell));
        }
    }
}

fn print_row(name: &str, cells: impl Iterator<Item = String>) {
    println!("| {name} | {} |", cells.collect::<Vec<_>>().join(" | "));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_program_misses_a_target_that_the_mean_meets() {
        let column = |target| Column { values: vec![5.0, 125.0], ..ratio("", target) };
        assert_eq!(column(Target::None).mean_cell(), "**25.0x**");
        assert_eq!(column(Target::Mean(20.0)).target_cell(), "20x: met");
        assert_eq!(column(Target::Mean(26.0)).target_cell(), "26x: **missed**");
        assert!(column(Target::MeanAndEach(20.0, 8.0)).target_cell().ends_with("**missed**"));
        assert!(column(Target::AtMost(100.0)).target_cell().ends_with("**missed**"));
    }
}
