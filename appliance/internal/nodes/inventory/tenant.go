//go:build linux

package inventory

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/internal/nodes/local"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/components/kube"
)

// Tenant is the API of a cluster that is awake.
type Tenant struct {
	Client   kubernetes.Interface
	Identity *kube.Identity
	// Local are its nodes on the host.
	Local *local.Nodes
	// Store is full when it takes no new object.
	Store interface{ Full() bool }
	// Deadline ends all writes of this reconcile, because a tenant's webhook may hang each of them.
	Deadline time.Time
}

const writeTimeout = 15 * time.Second

// Write makes one change in the cluster. An object that is gone or exists already counts as success.
func (t *Tenant) Write(ctx context.Context, step string, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, min(writeTimeout, time.Until(t.Deadline)))
	defer cancel()
	if err := do(ctx); client.IgnoreNotFound(client.IgnoreAlreadyExists(err)) != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	return nil
}

// DeletePod does not wait for the pod's kubelet.
func (t *Tenant) DeletePod(ctx context.Context, pod scaling.Pod) error {
	return t.Write(ctx, "delete the pod "+pod.Name, func(ctx context.Context) error {
		options := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(pod.UID)}
		return t.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)
	})
}

// reminderInterval is how often a warning is repeated. The cluster keeps an Event for an hour.
const reminderInterval = 30 * time.Minute

// Warning is an Event, which `kubectl describe` shows.
type Warning struct {
	About           core.ObjectReference
	Reason, Message string
}

// Warn creates an Event, unless this period has had the same.
func (s *Snapshot) Warn(ctx context.Context, w Warning) error {
	sum := sha256.Sum256([]byte(w.Message))
	name := strings.ToLower(fmt.Sprintf("berth-%s.%s.%x.%d", w.About.UID, w.Reason, sum[:4], s.Now.Truncate(reminderInterval).Unix()))
	if s.Lasted(Warned, name) != 0 {
		return nil
	}
	now := metav1.NewTime(s.Now)
	err := s.Tenant.Write(ctx, "warn about "+w.About.Name, func(ctx context.Context) error {
		_, err := s.Tenant.Client.CoreV1().Events(w.About.Namespace).Create(ctx, &core.Event{
			ObjectMeta: metav1.ObjectMeta{Name: name}, InvolvedObject: w.About, Type: core.EventTypeWarning, Reason: w.Reason, Message: w.Message,
			Source: core.EventSource{Component: "berth"}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
		}, metav1.CreateOptions{})
		return err
	})
	if err != nil {
		s.Memory.Timers.Reset(Warned, name)
	}
	return err
}
