// Package kubeversion knows which versions of Kubernetes this release runs, and when each ends.
package kubeversion

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/berth/berth/appliance/api"
)

// Default is the version that image/kubernetes is built from.
const Default = "1.37.3"

// A series is one minor version.
type series struct {
	// patch is the newest that Berth is tested with.
	patch string
	// ends is from https://kubernetes.io/releases.
	ends time.Time
}

// known is oldest first. It stops at the newest series that the nodes' containerd supports. The rule on
// api.ClusterSpec.Version names the same range.
func known() []series {
	day := func(year int, month time.Month, day int) time.Time {
		return time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
	}
	return []series{
		{"1.33.4", day(2026, time.June, 28)},
		{"1.34.3", day(2026, time.October, 27)},
		{"1.35.12", day(2027, time.February, 28)},
		{"1.36.8", day(2027, time.June, 28)},
		{Default, day(2027, time.October, 28)},
	}
}

func seriesOf(text string) (series, bool) {
	for _, s := range known() {
		if api.SameMinor(s.patch, text) {
			return s, true
		}
	}
	return series{}, false
}

// minor returns a version's first two numbers.
func minor(text string) string {
	if api.IsMinor(text) {
		return text
	}
	return text[:max(strings.LastIndex(text, "."), 0)]
}

func span() string { return minor(known()[0].patch) + " to " + minor(Default) }

// Check returns an error unless this release's nodes can run a version.
func Check(text string) error {
	if _, ok := seriesOf(text); !ok {
		return fmt.Errorf("this Berth's nodes run Kubernetes %s, and not %s: choose a version from `berth cluster versions`, or update Berth", span(), text)
	}
	return nil
}

// ForSpec returns "" in place of a version that the control API would refuse. A cluster that is made again from stored data
// then keeps that version in its status alone.
func ForSpec(text string) string {
	if Check(text) != nil {
		return ""
	}
	return text
}

// Ends returns when Kubernetes stops mending a version, or zero for one that this release does not know.
func Ends(text string) time.Time {
	s, _ := seriesOf(text)
	return s.ends
}

// Alert returns what is wrong with the version that a cluster runs, or "".
func Alert(cluster, running string, now time.Time) string {
	s, ok := seriesOf(running)
	if !ok {
		return fmt.Sprintf("it runs Kubernetes %s, and this Berth's nodes are made for %s: update Berth", running, span())
	} else if now.Before(s.ends) {
		return ""
	}
	wayOut := "update Berth, and then upgrade the cluster"
	if next := slices.Index(known(), s) + 1; next < len(known()) {
		wayOut = fmt.Sprintf("run `berth cluster upgrade %s --version %s`", cluster, minor(known()[next].patch))
	}
	return fmt.Sprintf("Kubernetes %s ended on %s, and gets no more security fixes: %s", minor(running), s.ends.Format(time.DateOnly), wayOut)
}

// compare orders versions that have passed api.ParseVersion.
func compare(a, b string) int {
	order, _ := version.MustParseGeneric(a).Compare(b)
	return order
}

// Newest returns the newest of some versions that wanted stands for, or "".
func Newest(wanted string, among []string) (newest string) {
	for _, candidate := range among {
		if isExact(candidate) && api.Matches(wanted, candidate) && (newest == "" || compare(candidate, newest) > 0) {
			newest = candidate
		}
	}
	return newest
}

func isExact(text string) bool {
	parsed, err := api.ParseVersion(text)
	return err == nil && parsed == text
}

// Resolve turns a minor version into its newest patch that this release knows or that is among had. It returns any other as it is.
func Resolve(wanted string, had ...string) (string, error) {
	if !api.IsMinor(wanted) {
		return wanted, nil
	}
	s, _ := seriesOf(wanted)
	return Newest(wanted, append([]string{s.patch}, had...)), Check(wanted)
}

// List returns the versions that can run, newest first. had says where those come from that need no download.
func List(had map[string]api.VersionSource, configured string, now time.Time) api.KubernetesVersionList {
	all := []string{configured}
	for _, s := range known() {
		all = append(all, s.patch)
	}
	for text := range had {
		all = append(all, text)
	}
	all = slices.DeleteFunc(all, func(text string) bool { return !isExact(text) || Check(text) != nil })
	slices.SortFunc(all, func(a, b string) int { return compare(b, a) })
	var list api.KubernetesVersionList
	for _, text := range slices.Compact(all) {
		source, here := had[text]
		if !here {
			source = api.VersionDownloadable
		}
		ends := Ends(text)
		list.Items = append(list.Items, api.KubernetesVersion{Version: text, Source: source, Default: text == configured, EndsAt: ends, Ended: !now.Before(ends)})
	}
	return list
}
