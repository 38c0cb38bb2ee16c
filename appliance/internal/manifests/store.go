package manifests

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/refusal"
)

// Vault keeps manifests until they are applied.
type Vault interface {
	Put(ctx context.Context, path string, secret []byte) error
	Delete(ctx context.Context, path string) error
}

// Check returns why a cluster cannot begin with the text. empty is true if it has only the built-in kinds.
func Check(text string, empty bool) error {
	objects, err := Parse(text)
	if err != nil || !empty {
		return err
	}
	return CheckKinds(objects)
}

// With stores the text, if there is any, names it in the cluster, and calls create.
func With(ctx context.Context, vault Vault, cluster *api.Cluster, text string, create func() error) error {
	if text == "" {
		return create()
	}
	id := strings.ToLower(rand.Text())
	if err := vault.Put(ctx, VaultPath(id), []byte(text)); err != nil {
		return fmt.Errorf("store the manifests: %w", err)
	}
	metav1.SetMetaDataAnnotation(&cluster.ObjectMeta, api.ManifestsAnnotation, id)
	err := create()
	// After any other failure the cluster may exist.
	if refusal.As(err) != nil || apierrors.IsAlreadyExists(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) {
		err = errors.Join(err, vault.Delete(context.WithoutCancel(ctx), VaultPath(id)))
	}
	return err
}
