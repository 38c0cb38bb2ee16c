package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// outDir is beside the images.
const outDir = "../../out/bench"

// A series has one value for each round.
type series []float64

func (s series) String() string {
	if len(s) == 0 {
		return ""
	}
	short := func(value float64) string {
		if value >= 100 {
			return fmt.Sprintf("%.0f", value)
		}
		return fmt.Sprintf("%.3g", value)
	}
	if len(s) == 1 {
		return short(s[0])
	}
	return fmt.Sprintf("%s (%s–%s)", short(rig.Median(s)), short(slices.Min(s)), short(slices.Max(s)))
}

type row struct {
	Name     string `json:"name"`
	Unit     string `json:"unit"`
	Against  string `json:"against,omitempty"`
	Berth    series `json:"berth"`
	Baseline series `json:"baseline,omitempty"`
	Ratio    series `json:"ratio,omitempty"`
}

// add takes one round's values.
func (r *row) add(berth, baseline float64) {
	if r.Berth = append(r.Berth, berth); r.Against != "" {
		r.Baseline, r.Ratio = append(r.Baseline, baseline), append(r.Ratio, berth/baseline)
	}
}

type report []*row

func (r *report) row(name, unit, against string) *row {
	added := &row{Name: name, Unit: unit, Against: against}
	*r = append(*r, added)
	return added
}

// publish prints a table in Markdown, and writes every round's values.
func (r report) publish(b *testing.B) {
	r = slices.DeleteFunc(r, func(row *row) bool { return len(row.Berth) == 0 })
	fmt.Print("\n| Measure | Berth | Against | Baseline | Ratio |\n|---|---|---|---|---|\n")
	for _, row := range r {
		fmt.Printf("| %s, %s | %s | %s | %s | %s |\n", row.Name, row.Unit, row.Berth, row.Against, row.Baseline, row.Ratio)
	}
	text, err := json.MarshalIndent(r, "", "  ")
	rig.Check(b, err)
	rig.Check(b, os.MkdirAll(outDir, 0o755))
	rig.Check(b, os.WriteFile(filepath.Join(outDir, "figures.json"), text, 0o644))
}
