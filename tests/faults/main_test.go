//go:build linux

// Package faults breaks what the built binary depends on, and checks what its users see. make test runs each fault in a small
// size, and make test-faults, with the tag vm, in full.
package faults

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) {
	if greed := os.Getenv(greedVariable); greed != "" {
		press(greed)
		return
	}
	rig.Main(m)
}

// serve starts a daemon on a new host, beside the other tests.
func serve(t *testing.T, config string) *rig.Daemon {
	t.Helper()
	t.Parallel()
	return rig.NewHost(t).Serve(config)
}

func configMaps(cfg *rest.Config) typed.ConfigMapInterface {
	return kubernetes.NewForConfigOrDie(cfg).CoreV1().ConfigMaps("default")
}

// noise returns a ConfigMap that PostgreSQL cannot compress.
func noise(name string, size int) *core.ConfigMap {
	data := make([]byte, size)
	rand.Read(data)
	return &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, BinaryData: map[string][]byte{"noise": data}}
}

// put writes noise, whether or not the name is taken.
func put(ctx context.Context, maps typed.ConfigMapInterface, name string, size int) error {
	_, err := maps.Update(ctx, noise(name, size), metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = maps.Create(ctx, noise(name, size), metav1.CreateOptions{})
	}
	return err
}

// awaitWords waits until what a command prints, whether or not it succeeds, has some words.
func awaitWords(h *rig.Host, commandLine, words string) {
	h.T.Helper()
	rig.Eventually(h.T, func() error {
		if got := h.Run(h.Command(rig.Binary(), strings.Fields(commandLine)...)); !strings.Contains(got.Stdout+got.Stderr, words) {
			return fmt.Errorf("%s gives %+v, want %q in it", commandLine, got, words)
		}
		return nil
	})
}

// checkUndisturbed fails the test unless the daemon and a cluster's members are the ones from before.
func checkUndisturbed(d *rig.Daemon, before *api.Cluster) {
	d.T.Helper()
	if now := rig.PIDs(d.AwaitReason(before.Name, api.ReasonServing)); !d.Alive() || !slices.Equal(now, rig.PIDs(before)) {
		d.T.Errorf("the daemon lives: %t; the members are %v, want %v", d.Alive(), now, rig.PIDs(before))
	}
}
