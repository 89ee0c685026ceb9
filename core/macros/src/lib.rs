//! `#[derive(Tree)]`. Use it through the `gradlo` crate.

#![forbid(unsafe_code)]

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Fields, Member, Path, parse_macro_input, parse_quote};

/// Implements `Tree` for a struct or an enum whose fields are trees.
///
/// - `#[tree(static)]` on a field treats it as a setting, which needs only `Clone`, `PartialEq` and
///   `Debug`. It must hold no tensors.
/// - `#[tree(crate = path)]` on the type names the gradlo crate, if that is not `gradlo`.
#[proc_macro_derive(Tree, attributes(tree))]
pub fn derive_tree(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(parse_macro_input!(input)).unwrap_or_else(syn::Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> syn::Result<TokenStream> {
    let mut root: Path = parse_quote!(::gradlo);
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("tree")) {
        attribute.parse_nested_meta(|meta| {
            if !meta.path.is_ident("crate") {
                return Err(meta.error("a type takes only `#[tree(crate = path)]`"));
            }
            root = meta.value()?.parse()?;
            Ok(())
        })?;
    }

    let cases = match &input.data {
        Data::Struct(data) => vec![Case::new(quote!(Self), None, &data.fields)?],
        Data::Enum(data) => {
            let cases = data.variants.iter().map(|variant| {
                let name = &variant.ident;
                Case::new(quote!(Self::#name), Some(name.unraw().to_string()), &variant.fields)
            });
            cases.collect::<syn::Result<_>>()?
        }
        Data::Union(_) => return Err(syn::Error::new(input.span(), "a union cannot be a tree")),
    };

    // A bound on a field's type would make a recursive type's impl depend on itself, so the
    // parameters are bound. Only a field that reaches into one, as `D::Batch` does, is bound
    // itself.
    let parameters: Vec<_> =
        input.generics.type_params().map(|param| param.ident.clone()).collect();
    let bounds = &mut input.generics.make_where_clause().predicates;
    for name in parameters {
        bounds.push(parse_quote!(#name: ::core::marker::Send + ::core::marker::Sync + 'static));
        for Field { ty, is_static, .. } in cases.iter().flat_map(|case| &case.fields) {
            let words = words(ty.clone());
            let Some(at) = words.iter().position(|word| name == word) else { continue };
            let is_projected = words.get(at + 1).is_some_and(|next| next == ":" || next == "as");
            let bounded = if is_projected { ty.clone() } else { quote!(#name) };
            match is_static {
                _ if words[..at].iter().any(|word| word == "PhantomData") => {}
                true => bounds.push(parse_quote!(#bounded: #root::tree::Setting + ::core::clone::Clone + ::core::cmp::PartialEq)),
                false => bounds.push(parse_quote!(#bounded: #root::Tree)),
            }
        }
    }

    let visit = cases.iter().map(Case::visit);
    let visit_mut = cases.iter().map(|case| case.visit_mut(&root));
    let duplicate = cases.iter().map(|case| case.duplicate(&root));
    let name = &input.ident;
    let (generics, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        #[allow(unused_variables)]
        impl #generics #root::Tree for #name #arguments #bounds {
            fn visit<'tree>(&'tree self, __walk: &mut #root::tree::Walk<'tree>) {
                match self { #(#visit)* }
                __walk.part(self);
            }
            fn visit_mut(&mut self, __walk: &mut #root::tree::WalkMut) {
                match self { #(#visit_mut)* }
                __walk.part(self);
            }
            fn duplicate(&self) -> Self {
                match self { #(#duplicate)* }
            }
        }
    })
}

/// The tokens of a type as text, without its brackets.
fn words(tokens: TokenStream) -> Vec<String> {
    let of_token = |token| match token {
        proc_macro2::TokenTree::Group(group) => words(group.stream()),
        other => vec![other.to_string()],
    };
    tokens.into_iter().flat_map(of_token).collect()
}

/// A struct, or one variant of an enum.
struct Case {
    path: TokenStream,
    variant: Option<String>,
    fields: Vec<Field>,
}

struct Field {
    member: Member,
    /// What the field is called inside a match arm. It has the type's span, where errors belong.
    binding: syn::Ident,
    ty: TokenStream,
    is_static: bool,
}

impl Case {
    fn new(path: TokenStream, variant: Option<String>, fields: &Fields) -> syn::Result<Self> {
        let fields =
            fields.iter().zip(fields.members()).enumerate().map(|(index, (field, member))| {
                let mut is_static = false;
                for attribute in
                    field.attrs.iter().filter(|attribute| attribute.path().is_ident("tree"))
                {
                    attribute.parse_nested_meta(|meta| {
                        is_static = meta.path.is_ident("static");
                        is_static
                            .then_some(())
                            .ok_or_else(|| meta.error("a field takes only `#[tree(static)]`"))
                    })?;
                }
                let ty = &field.ty;
                let span = proc_macro2::Span::call_site().located_at(ty.span());
                let binding = format_ident!("__field{index}", span = span);
                Ok(Field { member, binding, ty: quote!(#ty), is_static })
            });
        Ok(Self { path, variant, fields: fields.collect::<syn::Result<_>>()? })
    }

    fn arm(&self, body: TokenStream) -> TokenStream {
        let path = &self.path;
        let fields =
            self.fields.iter().map(|Field { member, binding, .. }| quote!(#member: #binding));
        quote!(#path { #(#fields),* } => { #body })
    }

    fn visit(&self) -> TokenStream {
        let variant = self.variant.iter();
        let fields = self.fields.iter().map(|Field { member, binding, is_static, .. }| {
            let name = match member {
                Member::Named(name) => name.unraw().to_string(),
                Member::Unnamed(index) => index.index.to_string(),
            };
            match is_static {
                true => quote!(__walk.setting(&#name, #binding);),
                false => quote!(__walk.child(&#name, #binding);),
            }
        });
        self.arm(quote!(#(__walk.plain(#variant);)* #(#fields)*))
    }

    fn visit_mut(&self, root: &Path) -> TokenStream {
        let bindings =
            self.fields.iter().filter(|field| !field.is_static).map(|field| &field.binding);
        self.arm(quote!(#(#root::Tree::visit_mut(#bindings, __walk);)*))
    }

    fn duplicate(&self, root: &Path) -> TokenStream {
        let path = &self.path;
        let fields =
            self.fields.iter().map(|Field { member, binding, is_static, .. }| match is_static {
                true => quote!(#member: ::core::clone::Clone::clone(#binding)),
                false => quote!(#member: #root::Tree::duplicate(#binding)),
            });
        self.arm(quote!(#path { #(#fields),* }))
    }
}
