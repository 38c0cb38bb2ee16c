//go:build linux

package e2e

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/tests/internal/rig"
)

// measure runs a command, and returns its time and the daemon's highest anonymous memory meanwhile.
func measure(b *testing.B, d *rig.Daemon, args ...string) (seconds, peakMiB float64) {
	cmd, done, began := d.Command(rig.Binary(), args...), make(chan error, 1), time.Now()
	cmd.Stderr = os.Stderr
	d.Start(cmd)
	go func() { done <- cmd.Wait() }()
	for tick := time.Tick(10 * time.Millisecond); ; {
		peakMiB = max(peakMiB, anonymousMiB(b, d.Status.PID))
		select {
		case err := <-done:
			rig.Check(b, err)
			return time.Since(began).Seconds(), peakMiB
		case <-tick:
		}
	}
}

// fillConfigMaps writes objects, each with 1 KiB of random text.
func fillConfigMaps(b *testing.B, c *rig.Cluster, count int) {
	maps := c.Client().CoreV1().ConfigMaps("default")
	var writers errgroup.Group
	writers.SetLimit(64)
	for i := range count {
		writers.Go(func() error {
			var text strings.Builder
			for text.Len() < 1<<10 {
				text.WriteString(rand.Text())
			}
			object := &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("object-", i)}, Data: map[string]string{"text": text.String()[:1<<10]}}
			_, err := maps.Create(context.Background(), object, metav1.CreateOptions{})
			return err
		})
	}
	rig.Check(b, writers.Wait())
}

// BenchmarkBackupAndRestore takes turns between 10,000 and 100,000 objects, and reports medians. The clusters are stopped,
// and a restore counts until its commit, so that no figure is an apiserver's.
func BenchmarkBackupAndRestore(b *testing.B) {
	host, sizes := rig.NewHost(b), []int{10_000, 100_000}
	d, file := host.Serve("limits: {memory: 8Gi}"), filepath.Join(b.TempDir(), "backup")
	for _, size := range sizes {
		name := fmt.Sprint("of-", size)
		fillConfigMaps(b, d.Create(name), size)
		d.Berth("cluster", "stop", name, "--wait")
	}
	// The next daemon has none of the memory that the writes took.
	d.Stop()
	d = host.Serve("")
	figures := map[string][2][]float64{}
	note := func(name string, size int, value float64) {
		both := figures[name]
		both[size] = append(both[size], value)
		figures[name] = both
	}
	for b.Loop() {
		for i, size := range sizes {
			seconds, peak := measure(b, d, "cluster", "backup", fmt.Sprint("of-", size), "--to", file)
			note("backup-s", i, seconds)
			note("backup-MiB", i, peak)
			seconds, peak = measure(b, d, "cluster", "restore", "copy", "--from", file)
			note("restore-s", i, seconds)
			note("restore-MiB", i, peak)
			database := "cluster_" + d.Object("copy").Status.Instance
			if got := d.Count(database, `SELECT count(*) FROM kine WHERE name LIKE '/registry/configmaps/default/object-%'`); got != size {
				b.Fatalf("%d objects are restored, want %d", got, size)
			}
			d.Berth("cluster", "delete", "copy", "--wait")
		}
	}
	b.ReportMetric(0, "ns/op")
	for name, both := range figures {
		b.ReportMetric(median(both[0]), name+"-10k")
		b.ReportMetric(median(both[1]), name+"-100k")
		b.ReportMetric(median(both[1])/median(both[0]), name+"-100k/10k")
	}
}
