package kubeversion

import (
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
)

func TestResolve(t *testing.T) {
	had := []string{"1.34.0", "1.35.9", "1.35.100", "1.36.partial", "1.38.0", "v1.33.9", "1.3"}
	for wanted, want := range map[string]string{"": "", "1.33": "1.33.4", "1.34": "1.34.3", "1.34.1": "1.34.1", "1.35": "1.35.100", "1.36": "1.36.8", "1.37": Default} {
		if got, err := Resolve(wanted, had...); got != want || err != nil {
			t.Errorf("%q gives %q, %v; want %q", wanted, got, err, want)
		}
	}
	if _, err := Resolve("1.38", had...); err == nil || !strings.Contains(err.Error(), "1.33 to 1.37, and not 1.38") {
		t.Errorf("1.38 gives %v", err)
	}
}

func TestList(t *testing.T) {
	had := map[string]api.VersionSource{Default: api.VersionBuiltIn, "1.34.10": api.VersionInstalled, "1.38.0": api.VersionInstalled, "notes": api.VersionInstalled}
	var got []string
	for _, v := range List(had, "1.36.1", Ends("1.34")).Items {
		got = append(got, fmt.Sprint(v.Version, " ", v.Source, " ", v.Default, v.Ended))
	}
	want := Default + " BuiltIn false false, 1.36.8 Downloadable false false, 1.36.1 Downloadable true false, 1.35.12 Downloadable false false, " +
		"1.34.10 Installed false true, 1.34.3 Downloadable false true, 1.33.4 Downloadable false true"
	if got := strings.Join(got, ", "); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestAlert(t *testing.T) {
	ended := Ends(Default)
	for running, want := range map[string]string{
		"1.33.0": "1.33 ended on 2026-06-28, and gets no more security fixes: run `berth cluster upgrade web --version 1.34`",
		Default:  "update Berth, and then upgrade", "1.38.0": "nodes are made for 1.33 to 1.37",
	} {
		if got := Alert("web", running, ended); !strings.Contains(got, want) {
			t.Errorf("%s gives %q, want %q", running, got, want)
		}
	}
	if got := Alert("web", Default, ended.Add(-time.Second)); got != "" {
		t.Errorf("a supported version gives %q", got)
	}
}

func TestControlAPITakesTheSameVersions(t *testing.T) {
	definition, err := fs.ReadFile(os.DirFS("../../api"), "crds/socialweb.computer_clusters.yaml")
	rule := regexp.MustCompile(`self\.matches\('(\^1.*)'\)`).FindSubmatch(definition)
	if err != nil || rule == nil || !strings.Contains(strings.Join(strings.Fields(string(definition)), " "), "run Kubernetes "+span()) {
		t.Fatalf("the definition has no rule that names %s: %v", span(), err)
	}
	taken := regexp.MustCompile(string(rule[1]))
	for number := range 100 {
		for _, text := range []string{fmt.Sprint("1.", number), fmt.Sprintf("1.%d.0", number)} {
			if err := Check(text); taken.MatchString(text) != (err == nil) || (ForSpec(text) == text) != (err == nil) {
				t.Errorf("the rule and Check differ on %s: %v", text, err)
			}
		}
	}
}
