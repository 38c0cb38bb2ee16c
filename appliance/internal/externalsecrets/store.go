package externalsecrets

import (
	"context"
	"embed"
	"encoding/json"
	"fmt"
	"path"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/internal/externalsecrets/recipe"
)

//go:embed definitions
var definitions embed.FS

const (
	fieldManager = "berth"
	// reviewInterval is how soon a definition or the store is back after a tenant has deleted it.
	reviewInterval = time.Minute
	retryInterval  = 5 * time.Second

	storeManifest = `{"apiVersion": "external-secrets.io/v1", "kind": "` + recipe.StoreKind + `", "metadata": {"name": "` + recipe.StoreName + `"},
		"spec": {"provider": {"vault": {"path": "secret", "version": "v2"}}}}`
)

// storeState is the result of the last attempt to write the definitions and the store.
type storeState struct {
	health Health
	next   time.Time
	err    error
	// foreign is true if the tenant has put in definitions of their own, and so has a controller for other stores.
	foreign bool
}

// status is that of a store or of an ExternalSecret.
type status struct {
	Conditions            []metav1.Condition `json:"conditions"`
	RefreshTime           metav1.Time        `json:"refreshTime,omitzero"`
	SyncedResourceVersion string             `json:"syncedResourceVersion,omitempty"`
	Binding               struct {
		Name string `json:"name"`
	} `json:"binding,omitzero"`
}

// statusOf takes a status that the tenant has made unreadable for none.
func statusOf(object *unstructured.Unstructured) (s status) {
	written, _ := object.Object["status"].(map[string]any)
	if runtime.DefaultUnstructuredConverter.FromUnstructured(written, &s) != nil {
		return status{}
	}
	return s
}

// setReady reports whether that changed anything.
func (s *status) setReady(object metav1.Object, ready bool, reason, message string) bool {
	condition := metav1.Condition{Type: "Ready", Status: metav1.ConditionFalse, Reason: reason, Message: fmt.Sprintf("%.1000s", message), ObservedGeneration: object.GetGeneration()}
	if ready {
		condition.Status = metav1.ConditionTrue
	}
	return meta.SetStatusCondition(&s.Conditions, condition)
}

// write names the UID, so that it misses an object that was made again.
func (s status) write(ctx context.Context, client dynamic.ResourceInterface, object metav1.Object) error {
	patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"uid": object.GetUID()}, "status": s})
	if err == nil {
		_, err = client.Patch(ctx, object.GetName(), types.MergePatchType, patch, metav1.PatchOptions{FieldManager: fieldManager}, "status")
	}
	if err != nil {
		return fmt.Errorf("write the status of %s: %w", object.GetName(), err)
	}
	return nil
}

func (c *Controller) keepStore(ctx context.Context, health Health) error {
	s := &c.store
	if health == s.health && time.Until(s.next) > 0 {
		return s.err
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if s.err = c.define(ctx); s.err == nil && !s.foreign {
		s.err = c.writeStore(ctx, health)
	}
	if s.health, s.next = health, time.Now().Add(reviewInterval); s.err != nil {
		s.next = time.Now().Add(retryInterval)
	}
	return s.err
}

// define applies without force, so that definitions which the tenant has replaced stay theirs.
func (c *Controller) define(ctx context.Context) error {
	client := c.objects.Resource(schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"})
	foreign := false
	for _, kind := range []string{"externalsecrets", "clustersecretstores"} {
		manifest, err := definitions.ReadFile(path.Join("definitions", kind+".yaml"))
		if err == nil {
			manifest, err = yaml.YAMLToJSON(manifest)
		}
		if err == nil {
			_, err = client.Patch(ctx, resource(kind).GroupResource().String(), types.ApplyPatchType, manifest, metav1.PatchOptions{FieldManager: fieldManager})
		}
		if apierrors.IsConflict(err) {
			foreign = true
			continue
		}
		if err == nil {
			err = c.awaitKind(ctx, kind)
		}
		if err != nil {
			return fmt.Errorf("define %s: %w", kind, err)
		}
	}
	c.store.foreign = foreign
	return nil
}

func (c *Controller) awaitKind(ctx context.Context, kind string) error {
	return wait.PollUntilContextCancel(ctx, batchDelay, true, func(ctx context.Context) (bool, error) {
		_, err := c.headers.Resource(resource(kind)).List(ctx, metav1.ListOptions{Limit: 1})
		if apierrors.IsNotFound(err) {
			return false, nil
		}
		return true, err
	})
}

func (c *Controller) writeStore(ctx context.Context, health Health) error {
	client := c.objects.Resource(resource("clustersecretstores"))
	store, err := client.Patch(ctx, recipe.StoreName, types.ApplyPatchType, []byte(storeManifest), metav1.PatchOptions{FieldManager: fieldManager, Force: new(true)})
	if err != nil {
		return fmt.Errorf("write the %s %s: %w", recipe.StoreKind, recipe.StoreName, err)
	}
	reason, message := "Valid", "the cluster's vault serves"
	switch health {
	case Starting:
		reason, message = "Starting", "the cluster's vault is starting"
	case Failing:
		reason, message = "Unavailable", "the cluster's vault is not running: its operator sees why with `berth cluster get`"
	}
	if s := statusOf(store); s.setReady(store, health == Serving, reason, message) {
		return s.write(ctx, client, store)
	}
	return nil
}

// Withdraw removes the store from a cluster that no longer has a vault. Its ExternalSecrets and Secrets stay.
func Withdraw(ctx context.Context, client kubernetes.Interface) error {
	stores := resource("clustersecretstores")
	err := client.CoreV1().RESTClient().Delete().AbsPath("apis", stores.Group, stores.Version, stores.Resource, recipe.StoreName).Do(ctx).Error()
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("remove the %s %s: %w", recipe.StoreKind, recipe.StoreName, err)
	}
	return nil
}
