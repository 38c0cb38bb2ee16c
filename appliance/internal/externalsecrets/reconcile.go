package externalsecrets

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/internal/externalsecrets/recipe"
)

// The reasons of an ExternalSecret's condition. Users' health checks know all but Unsupported from External Secrets.
const (
	reasonSynced      = "SecretSynced"
	reasonDeleted     = "SecretDeleted"
	reasonFailed      = "SecretSyncedError"
	reasonUnsupported = "Unsupported"
)

// reconcile brings one ExternalSecret's Secret and status up to date. What goes wrong is the tenant's to see, in that status.
func (c *Controller) reconcile(ctx context.Context, e *entry) outcome {
	// A refresh that runs out of time leaves some for the status.
	ctx, cancel := context.WithTimeout(ctx, 2*stepTimeout)
	defer cancel()
	client := c.objects.Resource(resource("externalsecrets")).Namespace(e.key.Namespace)
	object, err := client.Get(ctx, e.key.Name, metav1.GetOptions{})
	if err != nil || object.GetDeletionTimestamp() != nil {
		return outcome{failed: err != nil && !apierrors.IsNotFound(err), reads: e.last.reads}
	}
	s := statusOf(object)
	spec, _ := object.Object["spec"].(map[string]any)
	r, err := recipe.Parse(object.GetName(), spec)
	if err == nil && e.surplus {
		err = fmt.Errorf("Berth serves a cluster's oldest %d ExternalSecrets: delete some, or merge them with dataFrom", maxServed)
	}
	var o outcome
	var changed bool
	switch {
	case errors.Is(err, recipe.ErrOtherStore) && c.store.foreign:
	case err != nil:
		changed = s.setReady(object, false, reasonUnsupported, err.Error())
	default:
		t := &target{secrets: c.options.Client.CoreV1().Secrets(e.key.Namespace), owner: object, recipe: r}
		if changed, err = c.refresh(ctx, t, &s, e.written); err != nil {
			changed = s.setReady(object, false, reasonFailed, err.Error())
		}
		o = outcome{failed: err != nil, reads: r.Reads(), secret: r.Target.Name, secretVersion: t.version()}
		if interval := r.Interval(); interval > 0 {
			o.next = max(time.Until(s.RefreshTime.Add(interval)), time.Second)
		}
	}
	if changed && s.write(ctx, client, object) != nil {
		o.failed = true
	}
	return o
}

// refresh reads the vault and writes the Secret if that is due, and reports whether it has changed the status.
func (c *Controller) refresh(ctx context.Context, t *target, s *status, written bool) (changed bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if t.secret, err = t.get(ctx, t.recipe.Target.Name); err != nil {
		return false, err
	}
	object, r := t.owner, t.recipe
	reason, message := reasonSynced, "the Secret is synced"
	if r.Target.CreationPolicy == recipe.None {
		message = "the values are in the vault, and creationPolicy None writes no Secret"
	}
	if !r.Due(recipe.Facts{
		Now: time.Now(), Ready: meta.IsStatusConditionTrue(s.Conditions, "Ready"), RefreshedAt: s.RefreshTime.Time,
		Intact: t.intact(), Edited: s.SyncedResourceVersion != editVersion(object), Written: written,
	}) {
		return s.setReady(object, true, reason, message), nil
	}
	content, err := r.Build(ctx, c.vault, recipe.Metadata{Labels: object.GetLabels(), Annotations: object.GetAnnotations()})
	if err != nil {
		return false, err
	}
	switch {
	case r.Target.CreationPolicy == recipe.None:
	case content.Empty && r.Target.DeletionPolicy == recipe.Delete:
		reason, message, err = reasonDeleted, "the vault has none of the values, so deletionPolicy Delete leaves no Secret", t.remove(ctx, r.Target.Name)
	default:
		err = t.write(ctx, content)
	}
	if former := s.Binding.Name; err == nil && former != "" && former != r.Target.Name {
		err = t.remove(ctx, former)
	}
	if err != nil {
		return false, err
	}
	s.RefreshTime, s.SyncedResourceVersion, s.Binding.Name = metav1.Now(), editVersion(object), r.Target.Name
	s.setReady(object, true, reason, message)
	return true, nil
}
