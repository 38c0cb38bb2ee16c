package volumemove

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
)

const (
	// workNamespace has a move's journal, pods and staging claim. No Pod Security level keeps its pods from a host's paths.
	workNamespace = metav1.NamespaceSystem
	format        = 1
	recordKey     = "move.json"
)

var errTakenOver = errors.New("another `berth volume move` has taken this claim over")

// stagingName is the name of a claim's staging claim and of its journal.
func stagingName(claim types.NamespacedName) string {
	sum := sha256.Sum256([]byte(claim.String()))
	return fmt.Sprintf("berth-move-%x", sum[:10])
}

// A record says how far a move has got.
type record struct {
	Format int `json:"format"`
	// Claim is the old claim, and Policy its volume's reclaim policy. They are set before either is changed.
	Claim  *core.PersistentVolumeClaim        `json:"claim,omitempty"`
	Policy core.PersistentVolumeReclaimPolicy `json:"policy,omitempty"`
	// Target names the new PersistentVolume, once that has a verified copy and the old claim takes no more pods.
	Target string `json:"target,omitempty"`
}

// A journal keeps a record in a ConfigMap, which outlasts the old claim.
type journal struct {
	record
	maps      typed.ConfigMapInterface
	name, run string
	// stored is nil while there is no ConfigMap.
	stored *core.ConfigMap
}

func (j *journal) load(ctx context.Context) error {
	stored, err := j.maps.Get(ctx, j.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("look for an earlier move: %w", err)
	}
	err = json.Unmarshal([]byte(stored.Data[recordKey]), &j.record)
	if j.Format > format {
		return fmt.Errorf("a newer Berth has begun to move this claim, in format %d: finish with that one", j.Format)
	}
	if err != nil || j.Format < 1 || j.Target != "" && j.Claim == nil {
		return fmt.Errorf("the ConfigMap %s/%s, which records an earlier move, is damaged: look at it, and delete it to start again", workNamespace, j.name)
	}
	j.stored = stored
	return nil
}

// save fails if another run has saved since this one last did, so it also shows that this run may go on.
func (j *journal) save(ctx context.Context) error {
	j.Format = format
	text, _ := json.Marshal(j.record) // nothing in it can fail
	// A write that changed nothing would go unnoticed by the other run.
	next := &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: j.name}, Data: map[string]string{recordKey: string(text), "nonce": rand.Text()}}
	var err error
	if j.stored == nil {
		next, err = j.maps.Create(ctx, next, metav1.CreateOptions{})
	} else {
		next.ResourceVersion = j.stored.ResourceVersion
		next, err = j.maps.Update(ctx, next, metav1.UpdateOptions{})
	}
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) {
		return errTakenOver
	} else if err != nil {
		return fmt.Errorf("record the move: %w", err)
	}
	j.stored = next
	return nil
}

func (j *journal) remove(ctx context.Context) error {
	if err := j.maps.Delete(ctx, j.name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("remove the move's record: %w", err)
	}
	return nil
}
