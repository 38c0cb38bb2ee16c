package bench

import (
	"fmt"
	"path/filepath"
	"testing"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/tests/internal/rig"
)

// A filled is a daemon with one cluster of many objects.
type filled struct {
	*rig.Daemon
	cluster *rig.Cluster
	count   int
}

// fill ends with a new daemon, which has none of the memory that the writes took.
func fill(b *testing.B, count int) filled {
	d := rig.NewHost(b).Serve("limits: {memory: 4Gi}")
	cluster, _ := timeCreate(d, "big")
	maps := configMaps(cluster.Config())
	var writers errgroup.Group
	writers.SetLimit(64)
	for i := range count {
		writers.Go(func() error { return create(b.Context(), maps, fmt.Sprint("object-", i)) })
	}
	rig.Check(b, writers.Wait())
	d.Reexecute()
	d.AwaitReason("big", "ProcessGroupServing")
	return filled{d, cluster, count}
}

// list takes pages of 500, as kubectl does.
func (f filled) list() {
	maps, seen := configMaps(f.cluster.Config()), 0
	for options := (metav1.ListOptions{Limit: 500}); ; {
		page, err := maps.List(f.T.Context(), options)
		rig.Check(f.T, err)
		if seen, options.Continue = seen+len(page.Items), page.Continue; page.Continue == "" {
			break
		}
	}
	if seen < f.count {
		f.T.Fatalf("the list has %d objects, want %d", seen, f.count)
	}
}

func lists(b *testing.B, r *report) {
	small, large := fill(b, 10_000), fill(b, 100_000)
	// Ten times the objects may take ten times as long, and a fifth more for the noise.
	compare := func(name string, work func(filled), after func(filled)) {
		times := r.row(name+" of 100,000 objects", "s", "one of 10,000")
		memory := r.row(name+" of 100,000 objects, the daemon's peak", "MiB", "one of 10,000")
		for range rounds(b) {
			var seconds, peak [2]float64
			for i, f := range []filled{large, small} {
				seconds[i], peak[i] = f.Measure(func() { work(f) })
				after(f)
			}
			times.add(seconds[0], seconds[1])
			memory.add(peak[0], peak[1])
		}
	}
	compare("A paged list", filled.list, func(filled) {})

	// The clusters are stopped, and a restore counts until its commit, so that no figure is an apiserver's.
	file := func(f filled) string { return filepath.Join(filepath.Dir(f.State), "backup") }
	for _, f := range []filled{small, large} {
		f.Berth("cluster", "stop", "big", "--wait")
	}
	compare("A backup", func(f filled) { f.Berth("cluster", "backup", "big", "--to", file(f)) }, func(filled) {})
	compare("A restore", func(f filled) { f.Berth("cluster", "restore", "copy", "--from", file(f)) }, func(f filled) {
		database := "cluster_" + f.Object("copy").Status.Instance
		if got := f.Count(database, `SELECT count(*) FROM kine WHERE name LIKE '/registry/configmaps/default/object-%'`); got != f.count {
			b.Fatalf("%d objects are restored, want %d", got, f.count)
		}
		f.Berth("cluster", "delete", "copy", "--wait")
	})
}
