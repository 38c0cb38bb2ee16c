// Package volumemove moves a claim's data from a node's own disk to a volume of the class berth.
//
// It uses only the cluster's API, so it works for a gateway's tenant, and with a node whose agent is older than that class.
// It builds everywhere.
//
// The data is first copied to a staging claim, which changes nothing of the user's. Then the old claim is deleted but held
// by a finalizer, so that no pod can start on it, and the copy is brought up to date. Only then do the volumes change places.
package volumemove

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/sleep"
)

const (
	// MaxDuration is how long the pods of a move live.
	MaxDuration = 24 * time.Hour
	// cleanupTimeout bounds the requests that follow a failure or an interrupt.
	cleanupTimeout = 20 * time.Second
	pollInterval   = 250 * time.Millisecond
)

// Options describe a move.
type Options struct {
	Claim types.NamespacedName
	// Size is the new volume's, in bytes. Zero means the claim's request, or more if the data needs it.
	Size int64
	// OneNode lets a claim lose the access modes that a berth volume does not have.
	OneNode bool
	// Timeout bounds each wait for the cluster, and not the copy. Zero is without end.
	Timeout time.Duration
	// Step is told what happens now, perhaps several times running.
	Step func(string)
}

// Result describes a claim that is bound to a berth volume.
type Result struct {
	// Moved is false if it had been before.
	Moved bool
	Claim *core.PersistentVolumeClaim
	// Retained names the old PersistentVolume if its reclaim policy keeps it.
	Retained string
}

// A copier fills the staging claim.
type copier interface {
	// update makes it a verified copy of the source as that is now, and returns its PersistentVolume's name.
	update(ctx context.Context, from source) (string, error)
}

// A move is one run of the command.
type move struct {
	Options
	cluster
	journal *journal
	copier  copier
}

// Run can be interrupted at any point, and a later one goes on from there. Of two at once, the earlier fails.
func Run(ctx context.Context, config *rest.Config, options Options) (Result, error) {
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return Result{}, fmt.Errorf("reach the cluster: %w", err)
	}
	m := newMove(client, options)
	pods := &pods{cluster: m.cluster, config: config, staging: m.journal.name, run: m.journal.run}
	m.copier = &tarCopier{cluster: m.cluster, pods: pods, journal: m.journal, size: options.Size}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
		defer cancel()
		_ = pods.deleteOwn(ctx) // what is left ends after MaxDuration, or with the next run
	}()
	return m.run(ctx)
}

func newMove(client kubernetes.Interface, options Options) *move {
	return &move{
		Options: options, cluster: cluster{client: client, timeout: options.Timeout, step: options.Step},
		journal: &journal{maps: client.CoreV1().ConfigMaps(workNamespace), name: stagingName(options.Claim), run: strings.ToLower(rand.Text())},
	}
}

func (m *move) run(ctx context.Context) (Result, error) {
	if err := m.journal.load(ctx); err != nil {
		return Result{}, err
	}
	if m.journal.Target != "" {
		return m.switchVolumes(ctx)
	}
	claim, err := m.claims().Get(ctx, m.Claim.Name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return Result{}, fmt.Errorf("read the claim: %w", err)
	}
	if was := m.journal.Claim; was != nil && (err != nil || was.UID != claim.UID) {
		m.step(fmt.Sprintf("the claim of an earlier move was deleted, and the PersistentVolume %s retains its data", was.Spec.VolumeName))
		m.journal.record = record{}
	}
	switch {
	case err != nil:
		err = fmt.Errorf("there is no PersistentVolumeClaim %s: `kubectl get pvc --all-namespaces` lists them", m.Claim)
	case className(claim) == kube.VolumeClass:
		return Result{Claim: claim}, m.discard(ctx)
	default:
		if err = m.copyAndHold(ctx, claim); err == nil {
			return m.switchVolumes(ctx)
		}
	}
	if m.journal.Claim != nil {
		return Result{}, unfinished(err)
	}
	errDiscard := m.discard(ctx)
	if errors.Is(errDiscard, errTakenOver) {
		// That is also why this run has failed.
		return Result{}, errTakenOver
	}
	return Result{}, errors.Join(err, errDiscard)
}

// copyAndHold leaves the claim closed to pods, and the journal with the name of a verified copy.
func (m *move) copyAndHold(ctx context.Context, claim *core.PersistentVolumeClaim) error {
	if claim.DeletionTimestamp != nil && m.journal.Claim == nil {
		return fmt.Errorf("the claim %s is being deleted", m.Claim)
	}
	from, err := m.findSource(ctx, claim, m.OneNode)
	if err != nil {
		return err
	}
	if err := m.checkUnused(ctx, claim); err != nil {
		return err
	}
	if _, err := m.copier.update(ctx, from); err != nil {
		return err
	}
	if err := m.checkUnused(ctx, claim); err != nil {
		return err
	}
	if claim, err = m.hold(ctx, claim); err != nil {
		return err
	}
	// A pod may have come, and even gone again, before the claim was closed.
	if err := m.checkUnused(ctx, claim); err != nil {
		return err
	}
	if m.journal.Target, err = m.copier.update(ctx, from); err != nil {
		return err
	}
	m.journal.Claim = claim
	return m.journal.save(ctx)
}

// discard removes the staging claim and the journal, unless another run has taken them over.
func (m *move) discard(ctx context.Context) error {
	if m.journal.stored == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	if err := m.journal.save(ctx); err != nil {
		return err
	}
	if err := m.deleteStaging(ctx, m.journal.name); err != nil {
		return err
	}
	return m.journal.remove(ctx)
}

// cluster is the API that a move uses, and how it waits.
type cluster struct {
	client  kubernetes.Interface
	timeout time.Duration
	step    func(string)
}

// await calls look until it names nothing that it waits for.
func (c cluster) await(ctx context.Context, look func() (waiting string, err error)) error {
	for began := time.Now(); ; {
		waiting, err := look()
		waited := time.Since(began)
		switch {
		case err != nil || waiting == "":
			return err
		case c.timeout > 0 && waited > c.timeout:
			return fmt.Errorf("gave up after %s, while waiting for %s", c.timeout, waiting)
		case waited > 5*time.Second:
			c.step("waiting for " + waiting)
		}
		if !sleep.For(ctx, min(pollInterval+waited/10, 2*time.Second)) {
			return context.Cause(ctx)
		}
	}
}

// deleteStaging also deletes the pods of every run, which would hold the claim.
func (c cluster) deleteStaging(ctx context.Context, name string) error {
	err := c.deletePods(ctx, moveLabel+"="+name)
	if err == nil {
		err = c.client.CoreV1().PersistentVolumeClaims(workNamespace).Delete(ctx, name, metav1.DeleteOptions{})
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("delete the staging claim %s/%s: %w", workNamespace, name, err)
	}
	return nil
}
