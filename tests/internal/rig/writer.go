//go:build linux

package rig

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

// A Writer creates ConfigMaps without pause, and remembers those that were acknowledged.
type Writer struct {
	cluster *Cluster
	stop    func()

	mu    sync.Mutex
	acked []string
}

// StartWriter returns one that runs until the test ends.
func (c *Cluster) StartWriter() *Writer {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	w := &Writer{cluster: c, stop: func() { cancel(); running.Wait() }}
	maps := c.Client().CoreV1().ConfigMaps("default")
	for range 3 {
		running.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
				made, err := maps.Create(ctx, &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "write-"}}, metav1.CreateOptions{})
				if err == nil {
					w.mu.Lock()
					w.acked = append(w.acked, made.Name)
					w.mu.Unlock()
				}
			}
		})
	}
	c.T.Cleanup(w.stop)
	return w
}

// Written returns the names that were acknowledged.
func (w *Writer) Written() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.acked)
}

// AwaitMore returns when further writes have been acknowledged.
func (w *Writer) AwaitMore() {
	w.cluster.T.Helper()
	want := len(w.Written()) + 20
	Eventually(w.cluster.T, func() error {
		if got := len(w.Written()); got < want {
			return fmt.Errorf("%d writes are acknowledged, want %d", got, want)
		}
		return nil
	})
}

// CheckKept ends the writing, and looks for each acknowledged write.
func (w *Writer) CheckKept() {
	w.cluster.T.Helper()
	w.stop()
	found := strings.Fields(w.cluster.Kubectl("get", "configmaps", "-o", "name"))
	for _, name := range w.Written() {
		if !slices.Contains(found, "configmap/"+name) {
			w.cluster.T.Errorf("the acknowledged write %s is lost", name)
		}
	}
}

// Strict returns a configuration whose client fails the test on each error, also one that client-go would retry in silence.
func Strict(t testing.TB, cfg *rest.Config) *rest.Config {
	cfg = rest.CopyConfig(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return strict{t, next} })
	return cfg
}

type strict struct {
	t    testing.TB
	next http.RoundTripper
}

func (s strict) RoundTrip(r *http.Request) (*http.Response, error) {
	answer, err := s.next.RoundTrip(r)
	if r.Context().Err() == nil && (err != nil || answer.StatusCode >= http.StatusBadRequest) {
		s.t.Errorf("%s %s fails: %v, %v", r.Method, r.URL, err, answer)
	}
	return answer, err
}
