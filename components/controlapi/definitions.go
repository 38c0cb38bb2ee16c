package controlapi

import (
	"context"
	"fmt"
	"io/fs"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensions "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/yaml"
)

// Define applies the CustomResourceDefinitions in crds/*.yaml, and waits until their kinds are served.
func (s *Server) Define(ctx context.Context, definitions fs.FS) error {
	client, err := clientset.NewForConfig(s.Loopback)
	if err != nil {
		return fmt.Errorf("connect to the control API: %w", err)
	}
	paths, err := fs.Glob(definitions, "crds/*.yaml")
	if err != nil {
		return err
	}
	for _, path := range paths {
		manifest, err := fs.ReadFile(definitions, path)
		if err != nil {
			return err
		}
		if err := define(ctx, client, manifest); err != nil {
			return fmt.Errorf("define %s: %w", path, err)
		}
	}
	return nil
}

func define(ctx context.Context, client clientset.Interface, manifest []byte) error {
	crd := new(apiextensions.CustomResourceDefinition)
	if err := yaml.Unmarshal(manifest, crd); err != nil {
		return err
	}
	crds, name := client.ApiextensionsV1().CustomResourceDefinitions(), crd.Name
	if _, err := crds.Patch(ctx, name, types.ApplyPatchType, manifest, metav1.PatchOptions{FieldManager: "berth", Force: new(true)}); err != nil {
		return err
	}
	return wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, 2*time.Minute, true, func(ctx context.Context) (bool, error) {
		stored, err := crds.Get(ctx, name, metav1.GetOptions{})
		if err != nil || !apihelpers.IsCRDConditionTrue(stored, apiextensions.NamesAccepted) {
			return false, err
		}
		if establish(stored) {
			_, err := crds.UpdateStatus(ctx, stored, metav1.UpdateOptions{})
			if apierrors.IsConflict(err) {
				err = nil
			}
			return false, err
		}
		// The kind's storage starts at its first use, so this fails for a moment.
		list := client.Discovery().RESTClient().Get().AbsPath("apis", crd.Spec.Group, crd.Spec.Versions[0].Name, crd.Spec.Names.Plural)
		return list.Param("limit", "1").MaxRetries(0).Do(ctx).Error() == nil, nil
	})
}

// establish marks a kind as served since long ago, and reports whether that is a change. The server does so only on seeing
// the definition change, so not after a crash. It also delays each create until two seconds past the mark, for the sake of
// peers that we do not have.
func establish(crd *apiextensions.CustomResourceDefinition) bool {
	wanted := apiextensions.CustomResourceDefinitionCondition{
		Type: apiextensions.Established, Status: apiextensions.ConditionTrue, Reason: "InitialNamesAccepted", LastTransitionTime: metav1.Unix(0, 0),
	}
	if has := apihelpers.FindCRDCondition(crd, wanted.Type); has != nil && has.Status == wanted.Status && has.LastTransitionTime.Equal(&wanted.LastTransitionTime) {
		return false
	}
	apihelpers.RemoveCRDCondition(crd, wanted.Type)
	crd.Status.Conditions = append(crd.Status.Conditions, wanted)
	return true
}
