package externalsecrets

import (
	"context"
	"encoding/json"
	"fmt"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	metaapply "k8s.io/client-go/applyconfigurations/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/externalsecrets/recipe"
)

const managedLabel = "reconcile.external-secrets.io/managed"

// A target is an ExternalSecret's Secret. Each ExternalSecret applies under a manager's name of its own, so the apiserver
// removes the values that it no longer has and keeps those of others.
type target struct {
	secrets coreclient.SecretInterface
	owner   *unstructured.Unstructured
	recipe  *recipe.Recipe
	// secret is nil while there is none.
	secret *core.Secret
}

func (t *target) manager() string { return "external-secret-" + digest(t.owner.GetName())[:12] }

// sumAnnotation holds the digest of the values that this manager wrote. The status would show it to more people.
func (t *target) sumAnnotation() string { return api.Group + "/" + t.manager() }

func (t *target) get(ctx context.Context, name string) (*core.Secret, error) {
	secret, err := t.secrets.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the Secret %s: %w", name, err)
	}
	return secret, nil
}

// version is what the cache should show.
func (t *target) version() string {
	if t.secret == nil || !metav1.HasLabel(t.secret.ObjectMeta, managedLabel) {
		return ""
	}
	return t.secret.ResourceVersion
}

// intact reports whether the Secret still has the values that were last written. One that was edited has another manager.
func (t *target) intact() bool {
	if t.secret == nil || t.recipe.Target.CreationPolicy == recipe.None {
		return t.recipe.Target.CreationPolicy == recipe.None
	}
	own := map[string][]byte{}
	for _, entry := range t.secret.ManagedFields {
		var fields struct {
			Data map[string]json.RawMessage `json:"f:data"`
		}
		if entry.Manager != t.manager() || entry.FieldsV1 == nil || json.Unmarshal(entry.FieldsV1.GetRawBytes(), &fields) != nil {
			continue
		}
		for name, value := range t.secret.Data {
			if fields.Data["f:"+name] != nil {
				own[name] = value
			}
		}
	}
	return t.secret.Annotations[t.sumAnnotation()] == sum(own)
}

func sum(data map[string][]byte) string {
	// An empty value must give the same digest whether it is nil or not.
	texts := map[string]string{}
	for name, value := range data {
		texts[name] = fmt.Sprintf("%x", value)
	}
	return digest(texts)
}

func (t *target) write(ctx context.Context, content recipe.Content) error {
	wanted := t.recipe.Target
	secret := coreapply.Secret(wanted.Name, t.owner.GetNamespace()).WithData(content.Data).
		WithLabels(content.Labels).WithLabels(map[string]string{managedLabel: "true"}).
		WithAnnotations(content.Annotations).WithAnnotations(map[string]string{t.sumAnnotation(): sum(content.Data)})
	if content.Type != "" {
		secret.WithType(content.Type)
	}
	if wanted.Immutable {
		secret.WithImmutable(true)
	}
	switch {
	case wanted.CreationPolicy == recipe.Merge && t.secret == nil:
		return fmt.Errorf("the Secret %s does not exist, and creationPolicy Merge makes none: create it, or choose Owner", wanted.Name)
	case wanted.CreationPolicy == recipe.Merge:
		secret.WithUID(t.secret.UID)
	case wanted.CreationPolicy == recipe.Owner:
		if other := t.rival(); other != nil {
			return fmt.Errorf("the Secret %s belongs to the %s %s: choose another target.name, or creationPolicy Merge", wanted.Name, other.Kind, other.Name)
		}
		secret.WithOwnerReferences(metaapply.OwnerReference().WithAPIVersion(t.owner.GetAPIVersion()).WithKind(t.owner.GetKind()).
			WithName(t.owner.GetName()).WithUID(t.owner.GetUID()).WithController(true).WithBlockOwnerDeletion(true))
	}
	written, err := t.secrets.Apply(ctx, secret, metav1.ApplyOptions{FieldManager: t.manager(), Force: true})
	if err != nil {
		return fmt.Errorf("write the Secret %s: %w", wanted.Name, err)
	}
	t.secret = written
	return nil
}

// rival returns the Secret's controller, unless that is this ExternalSecret or an earlier one of its name.
func (t *target) rival() *metav1.OwnerReference {
	if t.secret == nil {
		return nil
	}
	if other := metav1.GetControllerOf(t.secret); other != nil && (other.Kind != t.owner.GetKind() || other.Name != t.owner.GetName()) {
		return other
	}
	return nil
}

// remove deletes a Secret only if this ExternalSecret owns it.
func (t *target) remove(ctx context.Context, name string) error {
	secret, err := t.get(ctx, name)
	if secret == nil || !metav1.IsControlledBy(secret, t.owner) {
		return err
	}
	if err := t.secrets.Delete(ctx, name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &secret.UID}}); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("delete the Secret %s: %w", name, err)
	}
	if name == t.recipe.Target.Name {
		t.secret = nil
	}
	return nil
}
