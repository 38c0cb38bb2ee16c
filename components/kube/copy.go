package kube

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	discovery "k8s.io/api/discovery/v1"
	networking "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/secretbox"
	"k8s.io/client-go/kubernetes/scheme"
	volumes "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
)

// ErrLocalVolume reports a volume whose data is on a node, and so in no copy.
var ErrLocalVolume = errors.New("has the class local, whose data stays on its node")

// Copy turns the stored objects of one cluster into those of another, which has keys of its own and none of the first one's nodes.
type Copy struct {
	From, To *Identity
	// Host is set for a clone, and returns its name for a host of Berth's Ingresses.
	Host func(string) string
}

// Object returns what the copy stores under a key, or nil for an object that is left behind.
func (c Copy) Object(key string, stored []byte) (copied []byte, err error) {
	name := strings.TrimPrefix(key, "/registry/")
	in := func(prefixes ...string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
	}
	switch {
	case in("minions/", "csinodes/", "leases/", "masterleases/", "peerserverleases/", "events/", "volumeattachments/", "resourceslices/",
		"certificatesigningrequests/", "podcertificaterequests/", "clustertrustbundles/kubernetes.io:kube-apiserver-serving:"),
		// The apiserver adds its authorities to this list, and would leave the original's in it.
		name == "configmaps/kube-system/extension-apiserver-authentication":
		return nil, nil
	case in("secrets/"):
		copied, err = c.secret(key, stored)
	case in("pods/", "endpointslices/", "services/endpoints/", "services/specs/", "ingress/", "persistentvolumes/"),
		in("configmaps/") && strings.HasSuffix(name, "/kube-root-ca.crt"):
		copied, err = c.edit(stored)
	default:
		return stored, nil
	}
	if err != nil {
		return nil, fmt.Errorf("copy %.300s: %w", name, err)
	}
	return copied, nil
}

func (c Copy) secret(key string, stored []byte) ([]byte, error) {
	ctx, bound := context.Background(), value.DefaultContext(key)
	plain, _, err := secretsCipher(c.From).TransformFromStorage(ctx, stored, bound)
	if err == nil {
		plain, err = c.edit(plain)
	}
	if err != nil {
		return nil, err
	}
	return secretsCipher(c.To).TransformToStorage(ctx, plain, bound)
}

// secretsCipher is what the apiserver makes of the encryption file.
func secretsCipher(id *Identity) value.Transformer {
	return value.NewPrefixTransformers(errors.New("it is not encrypted with the cluster's key"), value.PrefixTransformer{
		Prefix: []byte("k8s:enc:secretbox:v1:key1:"), Transformer: secretbox.NewSecretboxTransformer([32]byte(id.SecretsKey)),
	})
}

func (c Copy) edit(stored []byte) ([]byte, error) {
	object, kind, err := scheme.Codecs.UniversalDeserializer().Decode(stored, nil, nil)
	if err != nil {
		return nil, err
	}
	switch o := object.(type) {
	case *core.Secret:
		if o.Type == core.SecretTypeServiceAccountToken {
			o.Data = nil // the token controller fills it again
		}
	case *core.ConfigMap:
		o.Data = map[string]string{core.ServiceAccountRootCAKey: string(c.To.ServerCA.CertPEM())}
	case *core.Pod:
		if !unbind(o) {
			return nil, nil
		}
	case *discovery.EndpointSlice:
		if o.Labels[discovery.LabelManagedBy] == "endpointslice-controller.k8s.io" {
			return nil, nil
		}
	case *core.Endpoints: //nolint:staticcheck // clusters still store them
		if o.Labels["endpoints.kubernetes.io/managed-by"] == "endpoint-controller" {
			return nil, nil
		}
	case *core.Service:
		o.Status = core.ServiceStatus{}
	case *networking.Ingress:
		o.Status = networking.IngressStatus{}
		if c.Host != nil && ptr.Deref(o.Spec.IngressClassName, IngressClass) == IngressClass {
			rename(&o.Spec, c.Host)
		}
	case *core.PersistentVolume:
		if c.Host != nil && o.Annotations[volumes.AnnDynamicallyProvisioned] == LocalProvisioner {
			return nil, fmt.Errorf("it %w", ErrLocalVolume)
		}
	}
	object.GetObjectKind().SetGroupVersionKind(*kind)
	return runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), object)
}

// unbind makes a pod wait for a node again. It reports false for one that its controller will replace.
func unbind(pod *core.Pod) (keep bool) {
	if pod.Status.Phase == core.PodSucceeded || pod.Status.Phase == core.PodFailed {
		return true
	}
	pod.Spec.NodeName, pod.Status = "", core.PodStatus{Phase: core.PodPending, QOSClass: pod.Status.QOSClass}
	return pod.DeletionTimestamp == nil && metav1.GetControllerOf(pod) == nil
}

// rename also takes the old hosts out of the TLS entries, whose certificates are not for the new ones.
func rename(spec *networking.IngressSpec, host func(string) string) {
	for i, rule := range spec.Rules {
		if rule.Host == "" || host(rule.Host) == rule.Host {
			continue
		}
		spec.Rules[i].Host = host(rule.Host)
		for j := range spec.TLS {
			spec.TLS[j].Hosts = slices.DeleteFunc(spec.TLS[j].Hosts, func(listed string) bool { return listed == rule.Host })
		}
	}
	spec.TLS = slices.DeleteFunc(spec.TLS, func(entry networking.IngressTLS) bool { return len(entry.Hosts) == 0 })
}
