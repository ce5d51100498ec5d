//! Plots a table of results as SVG. The first column is the x axis, and the other columns get one chart per unit.

use std::io;
use std::path::Path;

use plotters::prelude::*;
use serde_json::Value;

/// For each unit, the suffix of the column names that are plotted in it, and the label of its y axis.
const UNITS: [(&str, &str); 3] =
    [("seconds", "seconds"), ("rows_per_second", "rows a second"), ("_ms", "milliseconds")];
const COLORS: [RGBColor; 4] =
    [RGBColor(59, 120, 231), RGBColor(217, 122, 6), RGBColor(23, 114, 69), RGBColor(187, 45, 37)];

pub(super) fn draw(name: &str, rows: &[Value], folder: &Path) -> io::Result<()> {
    let columns: Vec<_> = rows
        .iter()
        .take(1)
        .filter_map(Value::as_object)
        .flat_map(|row| row.keys().map(String::as_str))
        .collect();
    let of_unit =
        |(end, axis)| (axis, Vec::from_iter(columns.iter().copied().filter(|column| column.ends_with(end))));
    let charts: Vec<_> = UNITS.into_iter().map(of_unit).filter(|(_, series)| !series.is_empty()).collect();
    let path = folder.join(format!("{name}.svg"));
    let page = SVGBackend::new(&path, (480 * charts.len() as u32, 340)).into_drawing_area();
    page.fill(&WHITE).map_err(io::Error::other)?;
    for (area, (axis, series)) in page.split_evenly((1, charts.len())).iter().zip(charts) {
        let points = |column| {
            (0..).zip(rows).filter_map(move |(at, row): (i32, _)| {
                Some((SegmentValue::CenterOf(at), row[column].as_f64().filter(|it| *it > 0.0)?))
            })
        };
        let values = || series.iter().flat_map(|&column| points(column)).map(|(_, value)| value);
        let (low, high) =
            (values().reduce(f64::min).unwrap_or(1.0), values().reduce(f64::max).unwrap_or(1.0));
        let mut chart = ChartBuilder::on(area)
            .margin(14)
            .x_label_area_size(40)
            .y_label_area_size(72)
            .build_cartesian_2d(
                (0..rows.len() as i32 - 1).into_segmented(),
                (low / 3.0..high * 4.0).log_scale(),
            )
            .map_err(io::Error::other)?;
        let label = |at: &SegmentValue<i32>| match at {
            SegmentValue::CenterOf(at) => rows
                .get(*at as usize)
                .map(|row| row[columns[0]].to_string().replace('"', ""))
                .unwrap_or_default(),
            _ => String::new(),
        };
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh()
            .max_light_lines(0)
            .x_desc(columns[0].replace('_', " "))
            .y_desc(axis)
            .label_style(("sans-serif", 14));
        mesh.x_label_formatter(&label)
            .y_label_formatter(&|value| format!("{}", *value as f32))
            .draw()
            .map_err(io::Error::other)?;
        for (&column, color) in series.iter().zip(COLORS) {
            // System names are categories and not a scale, so no line joins their points.
            let line = if rows[0][columns[0]].is_string() { color.mix(0.0) } else { color.mix(1.0) };
            chart
                .draw_series(LineSeries::new(points(column), line.stroke_width(2)))
                .map_err(io::Error::other)?;
            let dots = chart
                .draw_series(points(column).map(|point| Circle::new(point, 4, color.filled())))
                .map_err(io::Error::other)?;
            dots.label(column.trim_end_matches("_ms").replace('_', " "))
                .legend(move |(x, y)| Circle::new((x + 10, y), 4, color.filled()));
        }
        if series.len() > 1 {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .label_font(("sans-serif", 14))
                .draw()
                .map_err(io::Error::other)?;
        }
    }
    page.present().map_err(io::Error::other)
}
