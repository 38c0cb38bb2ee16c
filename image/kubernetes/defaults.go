//go:build linux

package main

import (
	"context"
	"fmt"
	"path"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	rbac "k8s.io/api/rbac/v1"
	scheduling "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/kubernetes/pkg/api/legacyscheme"
	priorities "k8s.io/kubernetes/pkg/apis/scheduling/v1"
	rbacrest "k8s.io/kubernetes/pkg/registry/rbac/rest"
	schedulingrest "k8s.io/kubernetes/pkg/registry/scheduling/rest"
	"k8s.io/kubernetes/plugin/pkg/auth/authorizer/rbac/bootstrappolicy"
)

// defaultsHooks names the steps of an apiserver's start that make what prepareStore writes. Each first waits for a second, and
// then makes its objects one by one.
func defaultsHooks() []string {
	return []string{rbacrest.PostStartHookName, schedulingrest.PostStartHookName}
}

// prepareStore writes the default roles and priority classes into a store that is empty, and reports whether it did.
// If it is interrupted, the store is not empty at the next start, and upstream's steps add what is missing.
func prepareStore(ctx context.Context, storage storagebackend.Config) (prepared bool, err error) {
	store, err := clientv3.New(clientv3.Config{Endpoints: storage.Transport.ServerList, Logger: zap.NewNop()})
	if err != nil {
		return false, fmt.Errorf("open the store: %w", err)
	}
	defer store.Close()
	found, err := store.Get(ctx, storage.Prefix+"/", clientv3.WithPrefix(), clientv3.WithLimit(1), clientv3.WithKeysOnly())
	if err != nil {
		return false, fmt.Errorf("see whether the store is empty: %w", err)
	} else if len(found.Kvs) > 0 {
		return false, nil
	}
	// Writes that arrive together share a commit.
	var writes errgroup.Group
	for _, d := range defaultObjects() {
		writes.Go(func() error { return d.create(ctx, store, storage.Prefix) })
	}
	if err := writes.Wait(); err != nil {
		return false, fmt.Errorf("prepare the store: %w", err)
	}
	return true, nil
}

type object interface {
	runtime.Object
	metav1.Object
}

// A defaultObject is one that every cluster has.
type defaultObject struct {
	object
	version  schema.GroupVersion
	resource string
}

func defaultObjects() (all []defaultObject) {
	add := func(resource string, o object) {
		all = append(all, defaultObject{o, rbac.SchemeGroupVersion, resource})
	}
	for _, role := range append(bootstrappolicy.ClusterRoles(), bootstrappolicy.ControllerRoles()...) {
		add("clusterroles", &role)
	}
	for _, binding := range append(bootstrappolicy.ClusterRoleBindings(), bootstrappolicy.ControllerRoleBindings()...) {
		add("clusterrolebindings", &binding)
	}
	for _, roles := range bootstrappolicy.NamespaceRoles() {
		for _, role := range roles {
			add("roles", &role)
		}
	}
	for _, bindings := range bootstrappolicy.NamespaceRoleBindings() {
		for _, binding := range bindings {
			add("rolebindings", &binding)
		}
	}
	for _, class := range priorities.SystemPriorityClasses() {
		class = class.DeepCopy()
		class.Generation = 1
		all = append(all, defaultObject{class, scheduling.SchemeGroupVersion, "priorityclasses"})
	}
	return all
}

// create stores the object as the apiserver would.
func (d defaultObject) create(ctx context.Context, store *clientv3.Client, prefix string) error {
	scheme := legacyscheme.Scheme
	scheme.Default(d.object)
	rest.FillObjectMetaSystemFields(d.object)
	value, err := runtime.Encode(legacyscheme.Codecs.WithoutConversion().EncoderForVersion(protobuf.NewSerializer(scheme, scheme), d.version), d.object)
	if err != nil {
		return err
	}
	key := path.Join(prefix, d.resource, d.GetNamespace(), d.GetName())
	_, err = store.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", 0)).Then(clientv3.OpPut(key, string(value))).Commit()
	return err
}
