// Package controller has what every controller needs: finalizers, status updates and enqueueing.
//
// Each package below this one reconciles one resource. It observes without side effects, asks a pure function what to do,
// and then does that.
package controller

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// AddFinalizer stores a finalizer on an object, unless that is being deleted. Call it before anything that a deletion must undo.
func AddFinalizer(ctx context.Context, objects client.Writer, object client.Object, finalizer string) error {
	before := object.DeepCopyObject().(client.Object)
	if object.GetDeletionTimestamp() != nil || !controllerutil.AddFinalizer(object, finalizer) {
		return nil
	}
	if err := objects.Patch(ctx, object, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{})); err != nil {
		return fmt.Errorf("add the finalizer: %w", err)
	}
	return nil
}

// RemoveFinalizer lets a deletion finish. It fails with a conflict if the object has changed since it was read.
func RemoveFinalizer(ctx context.Context, objects client.Writer, object client.Object, finalizer string) error {
	before := object.DeepCopyObject().(client.Object)
	if !controllerutil.RemoveFinalizer(object, finalizer) {
		return nil
	}
	err := objects.Patch(ctx, object, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}))
	if client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("remove the finalizer: %w", err)
	}
	return nil
}

// PatchStatus stores the fields of object's status that differ from stored, so other writers' fields stay. It changes neither
// argument: the caller goes on with the spec that it decided on.
func PatchStatus(ctx context.Context, objects client.StatusClient, object, stored client.Object) error {
	if equality.Semantic.DeepEqual(object, stored) {
		return nil
	}
	if err := objects.Status().Patch(ctx, object.DeepCopyObject().(client.Object), client.MergeFrom(stored)); err != nil {
		return fmt.Errorf("update the status: %w", err)
	}
	return nil
}

// Queue lets any goroutine ask a controller to reconcile an object. Pass it to the builder's WatchesRawSource.
//
// It drops keys until the controller starts, because a controller begins by reconciling every object.
type Queue struct {
	queue atomic.Pointer[workqueue.TypedRateLimitingInterface[reconcile.Request]]
}

// Start implements source.Source.
func (q *Queue) Start(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	q.queue.Store(&queue)
	return nil
}

// Enqueue asks for a reconcile. It never blocks.
func (q *Queue) Enqueue(key types.NamespacedName) { q.EnqueueAfter(key, 0) }

// EnqueueAfter asks for a reconcile after a delay.
func (q *Queue) EnqueueAfter(key types.NamespacedName, delay time.Duration) {
	if queue := q.queue.Load(); queue != nil {
		(*queue).AddAfter(reconcile.Request{NamespacedName: key}, delay)
	}
}
